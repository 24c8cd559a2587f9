// Compiles computed sources into the same programs as copies, so that they run on every thread, and their inputs are
// checked as they pass.
import type { Box } from "../tensor/box.ts";
import { itemSize } from "../tensor/dtype.ts";
import { slice } from "../tensor/primitives.ts";
import type { ByteSource, Formula } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import { AREAS_PER_FORMULA, WORK_AREAS } from "./budget.ts";
import type { Axis, GatherContext } from "./gather-context.ts";
import { ADD_PRODUCT, BLEND, COPY, DECODE_MXFP4, SCALE_BLOCKS } from "./program.ts";

const FLOAT = 4;
/** The elements that share an exponent. */
export const MXFP4_BLOCK = 32;
const UNIT: Axis = { length: 1, from: 0, to: 0 };

/** Emits instructions that put a whole tensor at arena address `at`, packed unless `spread` gives other strides. */
export type Load = (batch: Batch, context: GatherContext, tensor: Tensor, at: number, spread?: number[]) => void;

/** A box of the result, and where it goes: an arena address, and strides in elements. */
interface Block {
  readonly row: number;
  readonly column: number;
  readonly rows: number;
  readonly columns: number;
  readonly at: number;
  readonly rowStride: number;
  readonly columnStride: number;
}

/** `gather`, for the matrix that `bytes` computes. */
export function gatherComputed(
  batch: Batch,
  context: GatherContext,
  load: Load,
  bytes: ByteSource,
  view: { start: number; axes: readonly Axis[]; at: number },
): void {
  const inputs = context.opened.inputsOf(bytes);
  const formula = bytes.formula as Formula;
  const { tileBytes, wideTileBytes } = context.layout;
  // The caller's work areas are in use, so the operands lie beyond them, and beyond those the inputs' own work areas.
  const areas = [0, 1, 2].map((index) => wideTileBytes + (WORK_AREAS + index) * tileBytes);
  const layout = { ...context.layout, wideTileBytes: wideTileBytes + AREAS_PER_FORMULA * tileBytes };
  const inner = { ...context, layout };
  const rank = formula.kind === "add-product" ? inputs[1].shape[1] : 1;

  if (formula.kind === "interleave-rows") {
    for (const block of blocks(inputs[0].shape[1], view.start, view.axes, view.at, itemSize(inputs[0].dtype)))
      for (const [part, at, spread] of interleaved(inputs, block)) load(batch, inner, part, at, spread);
    return;
  }
  if (formula.kind === "decode-mxfp4") {
    batch.factors.delete(areas[2]);
    const fetch = (index: number, box: Box): void => load(batch, inner, slice(inputs[index], box), areas[index]);
    for (const box of blocks(2 * inputs[0].shape[1], view.start, view.axes, view.at)) {
      decodeMxfp4(batch, box, tileBytes, fetch, areas);
    }
    return;
  }
  for (const box of blocks(inputs[0].shape[1], view.start, view.axes, view.at)) {
    for (const block of fitting(box, tileBytes / FLOAT, rank)) {
      const { row, column, rows, columns, at, rowStride, columnStride } = block;
      const isPacked = (columns === 1 || columnStride === 1) && (rows === 1 || rowStride === columns);
      const target = isPacked ? at : areas[0];
      const operand = (index: number, box: Box): number => {
        load(batch, inner, slice(inputs[index], box), index === 0 ? target : areas[index]);
        return areas[index];
      };
      operand(0, { offset: [row, column], size: [rows, columns] });
      if (formula.kind === "add-product") {
        const left = operand(1, { offset: [row, 0], size: [rows, rank] });
        // Each tile of a matrix needs the same one, and it can be costly to read: peft interleaves those of experts.
        const last = batch.factors.get(areas[2]);
        if (last?.bytes !== bytes || last.column !== column || last.columns !== columns) {
          batch.factors.set(operand(2, { offset: [0, column], size: [rank, columns] }), { bytes, column, columns });
        }
        batch.code.push(ADD_PRODUCT, target, left, areas[2], rows, columns, rank, formula.scale);
      } else if (formula.kind === "blend") {
        for (const [index, [keep, add]] of formula.factors.entries()) {
          load(batch, inner, slice(inputs[index + 1], { offset: [row, column], size: [rows, columns] }), areas[1]);
          const divisor = index === formula.factors.length - 1 ? formula.divisor : 1;
          batch.code.push(BLEND, target, areas[1], rows * columns, keep, add, divisor);
        }
      } else {
        const [height, width] = formula.block;
        const [firstRow, firstColumn] = [row % height, column % width];
        const scales = operand(1, {
          offset: [Math.floor(row / height), Math.floor(column / width)],
          size: [Math.ceil((firstRow + rows) / height), Math.ceil((firstColumn + columns) / width)],
        });
        batch.code.push(SCALE_BLOCKS, target, scales, rows, columns, height, width, firstRow, firstColumn);
      }
      if (isPacked) continue;
      const grid = [rows, rowStride * FLOAT, columns * FLOAT, columns, columnStride * FLOAT, FLOAT];
      batch.code.push(COPY, at, target, FLOAT, ...grid);
    }
  }
}

/** The rows that each input gives to a block, with their address and strides. */
function* interleaved(inputs: readonly Tensor[], block: Block): Generator<[Tensor, number, number[]]> {
  const { row, rows, column, columns, rowStride, columnStride } = block;
  const period = inputs.length;
  for (let skip = 0; skip < Math.min(period, rows); skip++) {
    const input = inputs[(row + skip) % period];
    const box = {
      offset: [Math.floor((row + skip) / period), column],
      size: [Math.ceil((rows - skip) / period), columns],
    };
    yield [slice(input, box), block.at + skip * rowStride * itemSize(input.dtype), [period * rowStride, columnStride]];
  }
}

/** Decodes the whole MXFP4 blocks that `box` reaches into, and copies its part of them. */
function decodeMxfp4(
  batch: Batch,
  box: Block,
  tileBytes: number,
  fetch: (input: number, box: Box) => void,
  [codes, exponents, decoded]: readonly number[],
): void {
  const [start, end] = [Math.floor(box.column / MXFP4_BLOCK), Math.ceil((box.column + box.columns) / MXFP4_BLOCK)];
  const whole = { ...box, column: start, columns: end - start };
  for (const { row, rows, column: first, columns: count } of fitting(whole, tileBytes / FLOAT / MXFP4_BLOCK, 1)) {
    fetch(0, { offset: [row, (first * MXFP4_BLOCK) / 2], size: [rows, (count * MXFP4_BLOCK) / 2] });
    fetch(1, { offset: [row, first], size: [rows, count] });
    batch.code.push(DECODE_MXFP4, decoded, codes, exponents, rows * count);
    const column = Math.max(box.column, first * MXFP4_BLOCK);
    const columns = Math.min(box.column + box.columns, (first + count) * MXFP4_BLOCK) - column;
    const target = box.at + ((row - box.row) * box.rowStride + (column - box.column) * box.columnStride) * FLOAT;
    const grid = [rows, box.rowStride * FLOAT, count * MXFP4_BLOCK * FLOAT, columns, box.columnStride * FLOAT, FLOAT];
    batch.code.push(COPY, target, decoded + (column - first * MXFP4_BLOCK) * FLOAT, FLOAT, ...grid);
  }
}

/** Cuts any strided view of a matrix that is `width` wide into boxes of it. */
function* blocks(width: number, start: number, axes: readonly Axis[], at: number, size = FLOAT): Generator<Block> {
  const across = axes.find(({ from }) => from === 1) ?? UNIT;
  const [row, column] = [Math.floor(start / width), start % width];
  const wraps = column + across.length > width;
  const down = (wraps ? undefined : axes.find((axis) => axis !== across && axis.from === width)) ?? UNIT;
  const other = axes.find((axis) => axis !== across && axis !== down);
  const columnStride = across.to;
  if (other) {
    const rest = axes.filter((axis) => axis !== other);
    for (let index = 0; index < other.length; index++) {
      yield* blocks(width, start + index * other.from, rest, at + index * other.to * size, size);
    }
  } else if (!wraps) {
    yield { row, column, rows: down.length, columns: across.length, at, rowStride: down.to, columnStride };
  } else {
    // The end of a row, whole rows, and the start of a row.
    for (let done = 0; done < across.length; ) {
      const columns = Math.min(width - ((start + done) % width), across.length - done);
      const rows = columns === width ? Math.floor((across.length - done) / width) : 1;
      const corner = { row: Math.floor((start + done) / width), column: (start + done) % width };
      const place = { at: at + done * columnStride * size, rowStride: width * columnStride, columnStride };
      yield { ...corner, rows, columns, ...place };
      done += rows * columns;
    }
  }
}

/** Cuts a block until it, and its two factors of this rank, each have at most `limit` elements. */
function* fitting(block: Block, limit: number, rank: number): Generator<Block> {
  const width = Math.ceil(block.columns / Math.ceil(block.columns / Math.floor(limit / rank)));
  const height = Math.floor(limit / Math.max(width, rank));
  for (let row = 0; row < block.rows; row += height) {
    for (let column = 0; column < block.columns; column += width) {
      yield {
        ...block,
        row: block.row + row,
        column: block.column + column,
        rows: Math.min(height, block.rows - row),
        columns: Math.min(width, block.columns - column),
        at: block.at + (row * block.rowStride + column * block.columnStride) * FLOAT,
      };
    }
  }
}
