import { type ReadOptions, readBuffer } from "../engine/read.ts";
import { rowMajorStrides } from "../tensor/box.ts";
import { concat, narrow } from "../tensor/compose.ts";
import { type Element, elementReader } from "../tensor/elements.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** As in torch, a tensor with more elements than this shows only the ends of each axis. */
const MAX_SHOWN = 1000;
const EDGE = 3;

export function formatNumber(value: number): string {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  if (Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(6));
  return Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9 ? rounded.toExponential() : String(rounded);
}

function formatElement(element: Element): string {
  if (Array.isArray(element)) return `(${element.map(formatNumber).join(", ")})`;
  return typeof element === "number" ? formatNumber(element) : String(element);
}

/** The values in nested brackets. It reads only those it shows. */
export async function tensorText(name: string, tensor: Tensor, reading: ReadOptions): Promise<string> {
  if (tensor.count === 0) return "[]";
  const elided = tensor.shape.map((length) => tensor.count > MAX_SHOWN && length > 2 * EDGE);
  const ends = (uncut: Tensor, axis: number): Tensor =>
    concat(
      [0, uncut.shape[axis] - EDGE].map((at) => narrow(uncut, axis, at, EDGE)),
      axis,
    );
  const shown = elided.reduce((result, cut, axis) => (cut ? ends(result, axis) : result), tensor);
  const at = elementReader(shown.dtype, new Uint8Array(await readBuffer(name, shown, reading)));
  const cells = Array.from({ length: shown.count }, (_, index) => formatElement(at(index)));
  const width = cells.reduce((widest, cell) => Math.max(widest, cell.length), 0);
  const strides = rowMajorStrides(shown.shape);
  const render = (axis: number, start: number): string => {
    if (axis === strides.length) return cells[start].padStart(width);
    const parts = Array.from({ length: shown.shape[axis] }, (_, index) =>
      render(axis + 1, start + index * strides[axis]),
    );
    if (elided[axis]) parts.splice(EDGE, 0, "...");
    return `[${parts.join(axis === strides.length - 1 ? ", " : `,\n${" ".repeat(axis + 1)}`)}]`;
  };
  return render(0, 0);
}
