// Seeded random numbers, boxes and tilings, for property tests.
import { wholeBox } from "../../src/tensor/box.ts";

export function seeded(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  const fraction = () => {
    state = (state + 0x6d2b79f5) | 0;
    let mixed = Math.imul(state ^ (state >>> 15), state | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return ((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32;
  };
  /** Both ends are included. */
  const int = (least, most) => least + Math.floor(fraction() * (most - least + 1));
  const shuffled = (items) =>
    Array.from(items, (item) => [fraction(), item])
      .sort(([a], [b]) => a - b)
      .map(([, item]) => item);

  /** Cuts a box up to `depth` times over. */
  const cut = (box, depth) => {
    const axis = int(0, box.size.length - 1);
    if (depth === 0 || !(box.size[axis] > 1)) return [box];
    const at = int(1, box.size[axis] - 1);
    return [
      ...cut({ offset: box.offset, size: box.size.with(axis, at) }, depth - 1),
      ...cut(
        { offset: box.offset.with(axis, box.offset[axis] + at), size: box.size.with(axis, box.size[axis] - at) },
        depth - 1,
      ),
    ];
  };

  return {
    int,
    shuffled,
    chance: (share) => fraction() < share,
    pick: (items) => items[int(0, items.length - 1)],
    bytes(length) {
      const bytes = new Uint8Array(length);
      for (let at = 0; at < length; at++) bytes[at] = fraction() * 256;
      return bytes;
    },
    shape: (mostAxes, longest) => Array.from({ length: int(0, mostAxes) }, () => int(1, longest)),
    /** A box that is not empty. */
    box(shape) {
      const size = shape.map((length) => int(1, length));
      return { offset: shape.map((length, axis) => int(0, length - size[axis])), size };
    },
    tiling: (shape, depth) => shuffled(cut(wholeBox(shape), depth)),
    /** Strides in any order of axes, some with gaps, some 0 and some overlapping, and the elements they span. */
    layout(shape) {
      const strides = shape.map(() => 0);
      let span = 1;
      for (const axis of fraction() < 0.5 ? shuffled(shape.keys()) : [...shape.keys()].reverse()) {
        const kind = fraction();
        strides[axis] = kind < 0.7 ? span : kind < 0.9 ? span + int(1, 3) : int(0, span);
        span += (shape[axis] - 1) * strides[axis];
      }
      return { strides, span };
    },
  };
}

/** Runs a property for each seed, and says which one failed. */
export async function forSeeds(count, property) {
  for (let seed = 0; seed < count; seed++) {
    try {
      await property(seeded(seed), seed);
    } catch (error) {
      error.message = `seed ${seed}: ${error.message}`;
      throw error;
    }
  }
}

/** Every index of a shape, in row-major order. */
export function indexesOf(shape) {
  return shape.reduce((all, length) => all.flatMap((index) => Array.from({ length }, (_, at) => [...index, at])), [[]]);
}

export const dot = (index, strides) => index.reduce((sum, at, axis) => sum + at * strides[axis], 0);
