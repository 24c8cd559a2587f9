export type Shape = readonly number[];

/** A rectangular region of a tensor. */
export interface Box {
  /** The index of its first element on each axis. */
  readonly offset: readonly number[];
  /** Its length on each axis. */
  readonly size: readonly number[];
}

export function volume(shape: Shape): number {
  let count = 1;
  for (let axis = 0; axis < shape.length; axis++) count *= shape[axis];
  return count;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

/** Whether `value` can be a shape, an offset or strides: a list of counts. */
export function isShape(value: unknown): value is Shape {
  if (!Array.isArray(value)) return false;
  return value.every((length) => Number.isSafeInteger(length) && length >= 0);
}

export function rowMajorStrides(shape: Shape): number[] {
  const strides = new Array<number>(shape.length);
  for (let axis = shape.length - 1, stride = 1; axis >= 0; axis--) {
    strides[axis] = stride;
    stride *= Math.max(shape[axis], 1);
  }
  return strides;
}

export function wholeBox(shape: Shape): Box {
  return { offset: shape.map(() => 0), size: shape };
}

export function fitsIn({ offset, size }: Box, shape: Shape): boolean {
  if (offset.length !== shape.length || size.length !== shape.length) return false;
  for (let axis = 0; axis < shape.length; axis++) {
    if (!(offset[axis] >= 0 && size[axis] >= 0 && offset[axis] + size[axis] <= shape[axis])) return false;
  }
  return true;
}

/** The elements that both boxes hold, if there are any. */
export function intersect(a: Box, b: Box): Box | undefined {
  const offset = new Array<number>(a.offset.length);
  const size = new Array<number>(a.offset.length);
  for (let axis = 0; axis < offset.length; axis++) {
    offset[axis] = Math.max(a.offset[axis], b.offset[axis]);
    size[axis] = Math.min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]) - offset[axis];
    if (size[axis] <= 0) return undefined;
  }
  return { offset, size };
}

/** `[4, 6]` */
export function formatShape(shape: Shape): string {
  return `[${shape.join(", ")}]`;
}

/** `[0:4, 2:6]` */
export function formatBox({ offset, size }: Box): string {
  return `[${offset.map((start, axis) => `${start}:${start + size[axis]}`).join(", ")}]`;
}

/** The index on each axis of the element that is `flat` elements in. */
export function unravel(shape: Shape, flat: number): number[] {
  return rowMajorStrides(shape).map((stride, axis) => Math.floor(flat / stride) % shape[axis]);
}
