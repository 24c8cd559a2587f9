// Numbers that one framework stores as Python numbers and another as tensors of one element, such as Adam's step.
import { numberOf, type PyValue } from "../encodings/pickle/values.ts";
import { type ReadOptions, readInto } from "../engine/read.ts";
import { memoryBytes } from "../storage/bytes.ts";
import { elementReader } from "../tensor/elements.ts";
import { Tensor, tensorOver } from "../tensor/tensor.ts";

function isScalarTensor(value: PyValue | undefined): value is Tensor {
  return value instanceof Tensor && value.count === 1;
}

/** The number that each value stands for, if it stands for one. */
export async function readScalars(
  values: readonly (PyValue | undefined)[],
  name: string,
  reading: ReadOptions = {},
): Promise<(number | undefined)[]> {
  const buffers = new Map(values.filter(isScalarTensor).map((tensor) => [tensor, new Uint8Array(tensor.byteLength)]));
  const reads = Array.from(buffers, ([tensor, into]) => ({ name, tensor, into }));
  if (reads.length > 0) await readInto(reads, reading);
  return values.map((value) =>
    isScalarTensor(value) ? Number(elementReader(value.dtype, buffers.get(value) as Uint8Array)(0)) : numberOf(value),
  );
}

/** A float32 tensor with no axes, as torch's optimizers count steps. */
export function scalarTensor(value: number): Tensor {
  const bytes = memoryBytes(Float32Array.of(value));
  return tensorOver({ kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size }, []);
}
