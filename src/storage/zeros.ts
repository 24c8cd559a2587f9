import type { Shape } from "../tensor/box.ts";
import { type DType, itemSize } from "../tensor/dtype.ts";
import { type Tensor, tensorOver } from "../tensor/tensor.ts";
import { memoryBytes } from "./bytes.ts";

/** One stored element, repeated. Shared memory lets any thread read it. */
export function zeros(dtype: DType, shape: Shape): Tensor {
  const bytes = memoryBytes(new Uint8Array(new SharedArrayBuffer(itemSize(dtype))), "zeros");
  const strides = shape.map(() => 0);
  return tensorOver({ kind: "stored", dtype, bytes, position: 0, length: bytes.size }, shape, 0, strides);
}
