// What ranks hold, as the plain data that they send to the rank that plans.
import { getOrInsert } from "../collections.ts";
import { type ErrorCode, RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type Box, formatShape, type Shape, sameShape } from "../tensor/box.ts";
import { type DType, isFloat } from "../tensor/dtype.ts";
import type { TensorLeaf } from "./state/leaves.ts";

export interface TensorType {
  readonly dtype: DType;
  readonly shape: Shape;
}

/** One rank's boxes of one tensor. */
export interface Holding extends TensorType {
  readonly name: string;
  readonly boxes: readonly (Box & { readonly file?: string })[];
}

/** One rank's holdings in columns, so that rank 0 has no objects for them. */
export interface Holdings {
  /** The JSON of each one's name, dtype and shape. Most ranks have the same. */
  readonly types: string;
  /** For each holding its number of boxes, and then each box's file, offset and size. */
  readonly boxes: Float64Array;
  /** Those that the boxes refer to by number. */
  readonly files: readonly (string | undefined)[];
}

/** Box `index` of the holding of `rank`. */
export interface HeldBox extends Box {
  readonly rank: number;
  readonly index: number;
  readonly file?: string;
}

/** Every rank's boxes of one tensor. `rank` is the first that has it. */
export interface SpreadTensor extends TensorType {
  readonly rank: number;
  readonly boxes: HeldBox[];
}

const MAX_LISTED = 20;

/** Collects what is wrong with a job, so that one error tells it all. */
export class Problems {
  readonly #found: { tensor: string; reason: string; code: ErrorCode; hint?: string }[] = [];

  add(tensor: string, reason: string, code: ErrorCode = "invalid", hint?: string): void {
    this.#found.push({ tensor, reason, code, hint });
  }

  addMissing(name: string): void {
    this.add(
      name,
      "the checkpoint does not have it",
      "not-found",
      `Pass ${option("strict", false)} to load what there is`,
    );
  }

  /** Whether a tensor of type `found` can fill one of type `wanted`. If not, that is a problem. */
  fits(name: string, found: TensorType, wanted: TensorType, cast: boolean): boolean {
    const castable = isFloat(found.dtype) && isFloat(wanted.dtype);
    const sameSize = sameShape(found.shape, wanted.shape);
    if (sameSize && (found.dtype === wanted.dtype || (cast && castable))) return true;
    const hint = sameSize && castable ? `Pass ${option("cast", true)} to convert it` : undefined;
    this.add(name, `the source has ${formatType(found)}, and the state wants ${formatType(wanted)}`, "invalid", hint);
    return false;
  }

  throwIfAny(file?: string): void {
    if (this.#found.length === 0) return;
    const [{ tensor, reason, code }, ...rest] = this.#found;
    const others = rest.slice(0, MAX_LISTED).map((it) => `\n  ${JSON.stringify(it.tensor)}: ${it.reason}`);
    if (rest.length > MAX_LISTED) others.push(`\n  and ${rest.length - MAX_LISTED} more`);
    const hint = [...new Set(this.#found.flatMap((it) => it.hint ?? []))].join(". ") || undefined;
    throw new RestitchError(code, rest.length > 0 ? `${reason}. Also:${others.join("")}` : reason, {
      file,
      tensor,
      hint,
    });
  }
}

export function formatType({ dtype, shape }: TensorType): string {
  return `${dtype} ${formatShape(shape)}`;
}

export function holdingsOf(leaves: readonly TensorLeaf[]): Holdings {
  return packHoldings(leaves.map(({ name, dtype, shape, parts }) => ({ name, dtype, shape, boxes: parts })));
}

type NamedType = [name: string, dtype: DType, shape: Shape];

export function packHoldings(holdings: Iterable<Holding>): Holdings {
  const [types, numbers]: [NamedType[], number[]] = [[], []];
  const files = new Map<string | undefined, number>();
  for (const { name, dtype, shape, boxes } of holdings) {
    types.push([name, dtype, shape]);
    numbers.push(boxes.length);
    for (const { offset, size, file } of boxes)
      numbers.push(
        getOrInsert(files, file, () => files.size),
        ...offset,
        ...size,
      );
  }
  return { types: JSON.stringify(types), boxes: Float64Array.from(numbers), files: [...files.keys()] };
}

/**
 * Each tensor with all ranks' boxes, in order of first appearance. Tensors of one shape that a rank holds alike, as it
 * does a model's layers, share their `HeldBox` objects.
 */
export function collect(byRank: readonly Holdings[], problems: Problems): Map<string, SpreadTensor> {
  const tensors = new Map<string, Collected>();
  const latestByShape = new Map<string, HeldBox[]>();
  const disputed = new Set<string>();
  const tensorFor = ([name, dtype, shape]: NamedType, rank: number): Collected => {
    const latest = getOrInsert(latestByShape, shape.join(), () => []);
    const own = { dtype, shape, rank, boxes: [], latest };
    const tensor = getOrInsert(tensors, name, () => own);
    if (tensor.dtype === dtype && sameShape(tensor.shape, shape)) return tensor;
    const reason = `it is ${formatType(tensor)} on rank ${tensor.rank}, and ${formatType(own)} on rank ${rank}`;
    if (!disputed.has(name)) problems.add(name, reason, "invalid", "Declare a rank's part of a tensor with shard()");
    disputed.add(name);
    // Its boxes go nowhere.
    return own;
  };
  const byTypes = new Map<string, Collected[]>();
  for (const [rank, holdings] of byRank.entries()) {
    const parse = (): Collected[] => JSON.parse(holdings.types).map((type: NamedType) => tensorFor(type, rank));
    addBoxes(getOrInsert(byTypes, holdings.types, parse), holdings, rank);
  }
  return tensors;
}

interface Collected extends SpreadTensor {
  /** By index: the last box that was made for any tensor of this shape. */
  readonly latest: HeldBox[];
}

function addBoxes(tensors: readonly Collected[], { boxes: numbers, files }: Holdings, rank: number): void {
  const isAt = (at: number, values: Shape): boolean => values.every((value, axis) => value === numbers[at + axis]);
  let at = 0;
  for (const { shape, boxes, latest } of tensors) {
    const axes = shape.length;
    for (let index = 0, count = numbers[at++]; index < count; index++, at += 1 + 2 * axes) {
      const [known, file] = [latest[index], files[numbers[at]]];
      if (
        known?.rank !== rank ||
        known.file !== file ||
        !isAt(at + 1, known.offset) ||
        !isAt(at + 1 + axes, known.size)
      ) {
        const [offset, size] = [at + 1, at + 1 + axes].map((from) => shape.map((_, axis) => numbers[from + axis]));
        latest[index] = { offset, size, rank, index, file };
      }
      boxes.push(latest[index]);
    }
  }
}
