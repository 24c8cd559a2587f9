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

export function holdingOf({ name, dtype, shape, parts }: TensorLeaf): Holding {
  return { name, dtype, shape, boxes: parts.map(({ offset, size }) => ({ offset, size })) };
}

/**
 * Each tensor with all ranks' boxes, in order of first appearance. Tensors of one shape that a rank holds alike, as it
 * does a model's layers, share their `HeldBox` objects.
 */
export function collect(byRank: readonly (readonly Holding[])[], problems: Problems): Map<string, SpreadTensor> {
  const tensors = new Map<string, SpreadTensor & { latest: HeldBox[] }>();
  const latestByShape = new Map<string, HeldBox[]>();
  const disputed = new Set<string>();
  for (const [rank, holdings] of byRank.entries()) {
    for (const holding of holdings) {
      const { name, dtype, shape, boxes } = holding;
      let tensor = tensors.get(name);
      if (!tensor) {
        tensor = { dtype, shape, rank, boxes: [], latest: getOrInsert(latestByShape, shape.join(), () => []) };
        tensors.set(name, tensor);
      }
      if (tensor.dtype === dtype && sameShape(tensor.shape, shape)) {
        for (let index = 0; index < boxes.length; index++) {
          const { offset, size, file } = boxes[index];
          const known = tensor.latest[index];
          const isKnown =
            known?.rank === rank &&
            known.file === file &&
            sameShape(known.offset, offset) &&
            sameShape(known.size, size);
          if (!isKnown) tensor.latest[index] = { offset, size, rank, index, file };
          tensor.boxes.push(tensor.latest[index]);
        }
      } else if (!disputed.has(name)) {
        disputed.add(name);
        const reason = `it is ${formatType(tensor)} on rank ${tensor.rank}, and ${formatType(holding)} on rank ${rank}`;
        problems.add(name, reason, "invalid", "Declare a rank's part of a tensor with shard()");
      }
    }
  }
  return tensors;
}
