// Tied weights, in checkpoints that store each name's copy and do not say which are one parameter.
import { firstDifference } from "../engine/compare.ts";
import { type ReadOptions, readBuffer } from "../engine/read.ts";
import { wholeBox } from "../tensor/box.ts";
import { slice } from "../tensor/primitives.ts";
import { sameElements, type Tensor } from "../tensor/tensor.ts";

/** Enough to tell nearly all different weights apart before any is read whole. */
const SAMPLE_LENGTH = 64;

/**
 * Maps each suspect that is an owner under another name to that owner. Matrices count as one if their values are equal.
 * Vectors must share their storage, since separate norms and biases are often equal.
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
  const byKind = new Map<string, [string, Tensor][]>();
  for (const owner of owners) {
    const alike = byKind.get(kindOf(owner[1])) ?? [];
    byKind.set(kindOf(owner[1]), alike);
    alike.push(owner);
  }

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
