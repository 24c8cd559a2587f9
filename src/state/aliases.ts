// Which tensors of a checkpoint are one tensor under several names. What a config ties is in models/ties.ts.
import { getOrInsert, groupBy } from "../collections.ts";
import { firstDifference } from "../engine/compare.ts";
import { type ReadOptions, readBuffer } from "../engine/read.ts";
import { wholeBox } from "../tensor/box.ts";
import { slice } from "../tensor/primitives.ts";
import type { Source } from "../tensor/source.ts";
import { piecesIn, sameElements, type Tensor } from "../tensor/tensor.ts";

/** Enough to tell nearly all different weights apart before any is read whole. */
const SAMPLE_LENGTH = 64;

/** A map in which tensors over the same stored elements, as tied weights are, count as one key. It reads no values. */
export class AliasMap<T> {
  readonly #byStart = new Map<Source, Map<number, [Tensor, T][]>>();

  get(tensor: Tensor): T | undefined {
    const [first] = piecesIn(tensor);
    const candidates = first && this.#byStart.get(first.source)?.get(first.start);
    return candidates?.find(([other]) => sameElements(other, tensor))?.[1];
  }

  /** Gives `value` back. The first value of a key stays, and an empty tensor is nobody's alias. */
  add(tensor: Tensor, value: T): T {
    const [first] = piecesIn(tensor);
    if (!first) return value;
    const starts = getOrInsert(this.#byStart, first.source, () => new Map());
    getOrInsert(starts, first.start, () => []).push([tensor, value]);
    return value;
  }
}

/**
 * For checkpoints that store a copy under each name: maps each suspect that is an owner's alias to that owner. Matrices
 * count as one if their values are equal. Vectors must share their storage, since separate norms are often equal.
 */
export async function findAliases(
  suspects: ReadonlyMap<string, Tensor>,
  owners: ReadonlyMap<string, Tensor>,
  reading: ReadOptions = {},
): Promise<Map<string, string>> {
  const samples = new Map<Tensor, Buffer>();
  const sampleOf = async (name: string, tensor: Tensor): Promise<Buffer> => {
    const size = tensor.shape.map((length, axis) => Math.min(length, axis === 1 ? SAMPLE_LENGTH : 1));
    const sample = samples.get(tensor) ?? Buffer.from(await readBuffer(name, slice(tensor, wholeBox(size)), reading));
    samples.set(tensor, sample);
    return sample;
  };
  const kindOf = ({ dtype, shape }: Tensor): string => `${dtype} ${shape}`;
  const byKind = groupBy(owners, ([, tensor]) => kindOf(tensor));

  const aliases = new Map<string, string>();
  for (const [name, tensor] of suspects) {
    for (const [owner, other] of tensor.count > 0 ? (byKind.get(kindOf(tensor)) ?? []) : []) {
      // Where the suspects are the owners, only an earlier name can own a later one.
      if (owner === name) break;
      const isTied =
        sameElements(tensor, other) ||
        (tensor.shape.length > 1 &&
          (await sampleOf(name, tensor)).equals(await sampleOf(owner, other)) &&
          !(await firstDifference({ name, tensor }, { name: owner, tensor: other }, reading)));
      if (!isTied) continue;
      aliases.set(name, owner);
      break;
    }
  }
  return aliases;
}
