// Matrices that are computed from others. Like every tensor they are descriptions, worked out as a job reads them.
import { type Shape, volume } from "../tensor/box.ts";
import { reshape } from "../tensor/compose.ts";
import { type DType, itemSize } from "../tensor/dtype.ts";
import type { ByteSource, Formula, Summary } from "../tensor/source.ts";
import { cast, type Tensor, tensorOver } from "../tensor/tensor.ts";
import { readBuffer } from "./read.ts";

/** `base + scale · left @ right`, in float32. The inner length must not be 0. */
export function plusProduct(name: string, base: Tensor, left: Tensor, right: Tensor, scale: number): Tensor {
  return computed(name, { kind: "add-product", scale }, base.shape, [base, left, right].map(widened));
}

export type Blend = Omit<Extract<Formula, { kind: "blend" }>, "kind">;

/** A weighted sum of tensors of any one shape, in float32. There is a pair of factors for each but the first. */
export function blended(name: string, parts: readonly Tensor[], blend: Blend): Tensor {
  const [{ shape, count }] = parts;
  if (count === 0) return widened(parts[0]);
  const width = shape.at(-1) ?? 1;
  const matrices = parts.map((part) => widened(reshape(part, [count / width, width])));
  return reshape(computed(name, { kind: "blend", ...blend }, matrices[0].shape, matrices), shape);
}

/** `base` with each block times its element of `scales`, in float32. Blocks at the far edges may be partial. */
export function timesBlockScales(name: string, base: Tensor, scales: Tensor, block: readonly number[]): Tensor {
  return computed(name, { kind: "scale-blocks", block }, base.shape, [base, scales].map(widened));
}

/** The float32 matrix that MXFP4 stands for. Both inputs are matrices of bytes, with 16 of `codes` to each exponent. */
export function fromMxfp4(name: string, codes: Tensor, exponents: Tensor): Tensor {
  return computed(name, { kind: "decode-mxfp4" }, [codes.shape[0], 2 * codes.shape[1]], [codes, exponents]);
}

/** A row of each of `parts` in turn, as one piece however many rows there are. They have one shape and one dtype. */
export function interleavedRows(name: string, parts: readonly Tensor[]): Tensor {
  const [{ dtype, shape }] = parts;
  return computed(name, { kind: "interleave-rows" }, [parts.length * shape[0], shape[1]], parts, dtype);
}

/**
 * Matrices with an element for each block of `matrix`, one of each of `dtypes`. `write` is given each block's
 * statistic, and a place for each result's element. The first job that needs them reads `matrix` an extra time.
 */
export function blockSummaries(
  name: string,
  matrix: Tensor,
  { statistic, block }: Pick<Summary, "statistic" | "block">,
  dtypes: readonly DType[],
  write: (statistic: number, view: DataView, ...places: number[]) => void,
): Tensor[] {
  const grid = matrix.shape.map((length, axis) => Math.ceil(length / block[axis]));
  const sizes = dtypes.map(itemSize);
  const starts = [0];
  for (const [index, size] of sizes.entries()) starts.push(starts[index] + size * volume(grid));
  const buffer = new SharedArrayBuffer(starts[dtypes.length]);
  const finish = (blocks: Float64Array): void => {
    const view = new DataView(buffer);
    for (const [at, value] of blocks.entries()) write(value, view, ...sizes.map((size, it) => starts[it] + at * size));
  };
  const bytes = derived(name, buffer.byteLength, "uint8", {
    version: JSON.stringify([statistic, block, dtypes]),
    address: { buffer, byteOffset: 0 },
    inputs: [widened(matrix)],
    summary: { statistic, block, finish, isFinished: false },
  });
  return dtypes.map((dtype, at) =>
    tensorOver({ kind: "stored", dtype, bytes, position: starts[at], length: starts[at + 1] - starts[at] }, grid),
  );
}

function widened(tensor: Tensor): Tensor {
  return cast(tensor, "float32");
}

function computed(
  name: string,
  formula: Formula,
  shape: Shape,
  inputs: readonly Tensor[],
  dtype: DType = "float32",
): Tensor {
  const bytes = derived(name, volume(shape), dtype, { version: JSON.stringify(formula), inputs, formula });
  return tensorOver({ kind: "stored", dtype, bytes, position: 0, length: bytes.size }, shape);
}

/** `count` elements that only the engine can make, so that reading them is a job. */
function derived(name: string, count: number, dtype: DType, fields: Partial<ByteSource>): ByteSource {
  const size = itemSize(dtype);
  const bytes: ByteSource = {
    ...fields,
    name,
    size: size * count,
    async read(into, position) {
      const first = Math.floor(position / size);
      const length = Math.ceil((position + into.length) / size) - first;
      const elements = tensorOver({ kind: "stored", dtype, bytes, position: 0, length: bytes.size }, [length], first);
      into.set(new Uint8Array(await readBuffer(name, elements), position % size, into.length));
    },
  };
  return bytes;
}
