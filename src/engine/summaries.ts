// The pass that comes before a job whose values depend on whole blocks of a matrix, as scales and norms do.
import { withExactCover } from "../tensor/cover.ts";
import { type ByteSource, rootOf, type Summary } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Batch } from "./batch.ts";
import type { ArenaLayout } from "./budget.ts";
import type { Slot } from "./plan.ts";
import type { Probe } from "./probes.ts";
import { MEASURE_BLOCKS } from "./program.ts";

/** A probe for each unfinished summary that these tensors need. Running them finishes those that they need in turn. */
export function summaryProbes(tensors: Iterable<Tensor>): Probe[] {
  const probes: Probe[] = [];
  const seen = new Set<ByteSource>();
  const visit = ({ listed }: Tensor): void => {
    for (const { source } of listed) {
      const root = rootOf(source);
      if (root.kind !== "stored" || !root.bytes.inputs || seen.has(root.bytes)) continue;
      seen.add(root.bytes);
      const { name, inputs, summary } = root.bytes;
      if (!summary) inputs.forEach(visit);
      else if (!summary.isFinished) probes.push(new BlockScan(name, inputs[0], summary));
    }
  };
  for (const tensor of tensors) visit(tensor);
  return probes;
}

class BlockScan implements Probe {
  readonly slots: readonly [Slot];
  readonly #summary: Summary;
  /** Held only while the matrix is being read. */
  #blocks: Float64Array | undefined;
  #unseen: number;

  constructor(name: string, matrix: Tensor, summary: Summary) {
    this.slots = [{ name, tensor: withExactCover(matrix, name) }];
    this.#summary = summary;
    this.#unseen = matrix.count;
  }

  emit(batch: Batch, _: ArenaLayout, [at]: readonly number[], first: number, count: number): void {
    const [allRows, allColumns] = this.slots[0].tensor.shape;
    const [height, width] = this.#summary.block;
    const isGreatest = this.#summary.statistic === "greatest-magnitude";
    // A tile is whole rows, or a part of one.
    const [row, column, columns] = [Math.floor(first / allColumns), first % allColumns, Math.min(count, allColumns)];
    const tile = [at, count / columns, columns, height, width, row % height, column % width];
    const down = Math.ceil(((row % height) + count / columns) / height);
    const across = Math.ceil(((column % width) + columns) / width);
    const blocksInRow = Math.ceil(allColumns / width);
    const corner = Math.floor(row / height) * blocksInRow + Math.floor(column / width);
    batch.measure([MEASURE_BLOCKS, Number(isGreatest), ...tile], down * across, (results) => {
      const blocks = this.#blocks ?? new Float64Array(Math.ceil(allRows / height) * blocksInRow);
      for (let index = 0; index < results.length; index++) {
        const place = corner + Math.floor(index / across) * blocksInRow + (index % across);
        blocks[place] = isGreatest ? Math.max(blocks[place], results[index]) : blocks[place] + results[index];
      }
      this.#unseen -= count;
      this.#blocks = this.#unseen > 0 ? blocks : undefined;
      if (this.#unseen > 0) return;
      this.#summary.finish(blocks);
      this.#summary.isFinished = true;
    });
  }
}
