// Finds MXFP4 weights, which are stored as bytes: two 4-bit floats in each, and a power of two for every 32.

import { fromMxfp4 } from "../engine/computed.ts";
import { RestitchError } from "../errors.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "../state/entry.ts";
import { formatShape, sameShape } from "../tensor/box.ts";
import { reshape, select, stack } from "../tensor/compose.ts";
import { permute } from "../tensor/primitives.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** How the names of the codes and the exponents end, and what the decoded weight's name drops. */
const SPELLINGS = [
  // gpt-oss, whose bfloat16 releases hold each expert as [in, out].
  { codes: "_blocks", exponents: "_scales", drop: /_blocks$/, isTransposed: true },
  // compressed-tensors
  { codes: ".weight_packed", exponents: ".weight_scale", drop: /_packed$/, isTransposed: false },
  // DeepSeek
  { codes: ".weight", exponents: ".scale", drop: /$/, isTransposed: false },
];

export interface Mxfp4Weight {
  readonly exponents: TensorEntry;
  /** The float32 weight, under the name that it has in an unquantized model. */
  decode(): TensorEntry;
}

/** By the name of their codes. */
export function findMxfp4(entries: readonly Entry[], file: string): Map<string, Mxfp4Weight> {
  const tensors = new Map(entries.filter(isTensorEntry).map((entry) => [entry.name, entry]));
  const found = new Map<string, Mxfp4Weight>();
  for (const codes of tensors.values()) {
    const spelling = SPELLINGS.find((it) => codes.name.endsWith(it.codes));
    if (!spelling || !/^(u?int8|float4_e2m1fn_x2)$/.test(codes.value.dtype)) continue;
    const exponents = tensors.get(codes.name.slice(0, -spelling.codes.length) + spelling.exponents);
    if (!exponents || !/^(uint8|float8_e8m0fnu)$/.test(exponents.value.dtype)) continue;
    const decode = (): TensorEntry => {
      const grid = exponents.value.shape;
      const flat = [...grid.slice(0, -1), 16 * grid[grid.length - 1]];
      if (grid.length < 2 || ![flat, [...grid, 16]].some((shape) => sameShape(shape, codes.value.shape))) {
        const shapes = `it is ${formatShape(codes.value.shape)} and its scales are ${formatShape(grid)}`;
        const reason = `${shapes}, but MXFP4 has 16 bytes to a scale`;
        throw new RestitchError("invalid", reason, { file, tensor: codes.name });
      }
      const renamed = (name: string): string => name.replace(spelling.drop, "");
      const { name, path, role } = codes;
      return {
        name: renamed(name),
        path: path.map((key, at) => (at === path.length - 1 ? renamed(String(key)) : key)),
        role: role?.kind === "weight" ? { ...role, parameter: renamed(role.parameter) } : role,
        value: decoded(name, reshape(codes.value, flat), exponents.value, spelling.isTransposed),
      };
    };
    found.set(codes.name, { exponents, decode });
  }
  return found;
}

function decoded(name: string, codes: Tensor, exponents: Tensor, isTransposed: boolean): Tensor {
  if (codes.shape.length > 2) {
    const expert = (_: unknown, index: number): Tensor =>
      decoded(name, select(codes, 0, index), select(exponents, 0, index), isTransposed);
    return stack(Array.from({ length: codes.shape[0] }, expert));
  }
  const matrix = fromMxfp4(name, codes, exponents);
  return isTransposed ? permute(matrix, [1, 0]) : matrix;
}
