import type { Shape } from "../tensor/box.ts";
import { type DType, itemSize } from "../tensor/dtype.ts";
import { type Tensor, tensorOver } from "../tensor/tensor.ts";
import { memoryBytes } from "./bytes.ts";

export function zeros(dtype: DType, shape: Shape): Tensor {
  return repeated(new SharedArrayBuffer(itemSize(dtype)), "zeros", dtype, shape);
}

/** In float32. */
export function ones(shape: Shape): Tensor {
  return repeated(new Float32Array(new SharedArrayBuffer(4)).fill(1).buffer, "ones", "float32", shape);
}

/** One stored element, repeated. Shared memory lets any thread read it. */
function repeated(element: SharedArrayBuffer, name: string, dtype: DType, shape: Shape): Tensor {
  const bytes = memoryBytes(new Uint8Array(element), name);
  const strides = shape.map(() => 0);
  return tensorOver({ kind: "stored", dtype, bytes, position: 0, length: bytes.size }, shape, 0, strides);
}
