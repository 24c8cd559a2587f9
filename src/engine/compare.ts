import { formatShape, sameShape, unravel, volume } from "../tensor/box.ts";
import { assertCovered } from "../tensor/cover.ts";
import { itemSize } from "../tensor/dtype.ts";
import { slice } from "../tensor/primitives.ts";
import { sameElements, Tensor } from "../tensor/tensor.ts";
import { DEFAULT_MEMORY } from "./budget.ts";
import type { Slot } from "./plan.ts";
import { type ReadOptions, readInto } from "./read.ts";
import { tiles } from "./tiles.ts";

const MAX_BLOCK_BYTES = 2 ** 22;

/** Says how two tensors differ, as in "at [3, 0]", or gives `undefined` if they are equal bit for bit. */
export async function firstDifference(a: Slot, b: Slot, options: ReadOptions = {}): Promise<string | undefined> {
  const { dtype, shape } = a.tensor;
  if (dtype !== b.tensor.dtype) return `in dtype (${dtype} and ${b.tensor.dtype})`;
  if (!sameShape(shape, b.tensor.shape)) return `in shape (${formatShape(shape)} and ${formatShape(b.tensor.shape)})`;
  if (sameElements(a.tensor, b.tensor)) return undefined;
  for (const { name, tensor } of [a, b]) assertCovered(tensor, name, options.origin);

  const size = itemSize(dtype);
  const limit = Math.ceil(
    Math.min(MAX_BLOCK_BYTES, (options.memory ?? DEFAULT_MEMORY) / 4, a.tensor.byteLength) / size,
  );
  const buffers = [a, b].map(() => Buffer.allocUnsafeSlow(limit * size));
  for (const box of tiles(new Tensor(dtype, shape, []), limit)) {
    const [left, right] = buffers.map((buffer) => buffer.subarray(0, volume(box.size) * size));
    const reads = [a, b].map(({ name, tensor }, side) => ({
      name,
      tensor: slice(tensor, box),
      into: side === 0 ? left : right,
    }));
    await readInto(reads, { ...options, allow: ["overflow"] });
    if (left.equals(right)) continue;
    const element = Math.floor(left.findIndex((byte, index) => byte !== right[index]) / size);
    return `at ${formatShape(unravel(box.size, element).map((within, axis) => box.offset[axis] + within))}`;
  }
  return undefined;
}
