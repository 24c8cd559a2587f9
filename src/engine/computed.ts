// Matrices that are computed from others. Like every tensor they are descriptions, worked out as a job reads them.
import { narrow, reshape } from "../tensor/compose.ts";
import type { ByteSource, Formula } from "../tensor/source.ts";
import { cast, type Tensor, tensorOver } from "../tensor/tensor.ts";
import { readBuffer } from "./read.ts";

/** `base + scale · left @ right`, in float32. The inner length must not be 0. */
export function plusProduct(name: string, base: Tensor, left: Tensor, right: Tensor, scale: number): Tensor {
  return computed(name, { kind: "add-product", scale }, [base, left, right]);
}

/** `base` with each block times its element of `scales`, in float32. Blocks at the far edges may be partial. */
export function timesBlockScales(name: string, base: Tensor, scales: Tensor, block: readonly number[]): Tensor {
  return computed(name, { kind: "scale-blocks", block }, [base, scales]);
}

function computed(name: string, formula: Formula, inputs: readonly Tensor[]): Tensor {
  const [{ shape, count }] = inputs;
  const bytes: ByteSource = {
    name,
    size: 4 * count,
    version: JSON.stringify(formula),
    inputs: inputs.map((input) => cast(input, "float32")),
    formula,
    async read(into, position) {
      const first = Math.floor(position / 4);
      const elements = narrow(reshape(tensor, [count]), 0, first, Math.ceil((position + into.length) / 4) - first);
      into.set(new Uint8Array(await readBuffer(name, elements), position % 4, into.length));
    },
  };
  const tensor = tensorOver({ kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size }, shape);
  return tensor;
}
