// Work that looks at values and writes nothing. It runs a tile at a time on every thread, as copies do.
import { volume } from "../tensor/box.ts";
import { DTYPES, itemSize } from "../tensor/dtype.ts";
import { Batch } from "./batch.ts";
import type { ArenaLayout } from "./budget.ts";
import { type CompileContext, compileTile, isTransposed, MAX_CODE_LENGTH } from "./compile.ts";
import { GAP_RESULTS, NON_FINITE_RESULTS } from "./kernels/measure.ts";
import type { Slot } from "./plan.ts";
import { COMPARE, SCAN } from "./program.ts";
import { type Tile, tiles } from "./tiles.ts";

/** Its results are complete once `execute` has run it. Indexes in them count elements in row-major order. */
export interface Probe {
  /** Tensors of one shape, each with exactly one piece for every element. */
  readonly slots: readonly Slot[];
  /** Emits the instruction for a tile of `count` elements from index `first`, whose tensors lie at `places`. */
  emit(batch: Batch, layout: ArenaLayout, places: readonly number[], first: number, count: number): void;
}

/** Elements are close when `|a - b| <= atol + rtol × |b|`. Two NaNs are close. */
export interface Tolerance {
  /** The absolute tolerance. The default is 0. */
  atol?: number;
  /** The tolerance relative to the second value. The default is 0. */
  rtol?: number;
}

/** The greatest of some numbers, and the first index at which it occurs. */
export interface Peak {
  value: number;
  index: number;
}

function raise(peak: Peak, value: number, index: number): void {
  if (value > peak.value || (value === peak.value && index < peak.index)) Object.assign(peak, { value, index });
}

/** Finds the elements of two tensors that are not close. Their dtypes may differ. */
export class Comparison implements Probe {
  readonly slots: readonly [Slot, Slot];
  count = 0;
  readonly absolute: Peak = { value: 0, index: 0 };
  readonly relative: Peak = { value: 0, index: 0 };
  readonly #tolerance: Tolerance;

  constructor(a: Slot, b: Slot, tolerance: Tolerance = {}) {
    this.slots = [a, b];
    this.#tolerance = tolerance;
  }

  emit(batch: Batch, layout: ArenaLayout, places: readonly number[], first: number, count: number): void {
    const { atol = 0, rtol = 0 } = this.#tolerance;
    const runs = this.slots.flatMap(({ tensor }, side) => [DTYPES.indexOf(tensor.dtype), places[side]]);
    const instruction = [COMPARE, ...runs, count, atol, rtol, layout.wideTileBytes, layout.tileBytes];
    batch.measure(instruction, GAP_RESULTS, ([differing, absolute, absoluteAt, relative, relativeAt]) => {
      this.count += differing;
      raise(this.absolute, absolute, first + absoluteAt);
      raise(this.relative, relative, first + relativeAt);
    });
  }
}

export interface Occurrences {
  count: number;
  first: number;
}

const none = (): Occurrences => ({ count: 0, first: Number.POSITIVE_INFINITY });

/** Finds the NaNs and infinities of a floating or complex tensor. */
export class NonFiniteScan implements Probe {
  readonly slots: readonly [Slot];
  readonly nan = none();
  readonly positive = none();
  readonly negative = none();

  constructor(slot: Slot) {
    this.slots = [slot];
  }

  emit(batch: Batch, _: ArenaLayout, [at]: readonly number[], first: number, count: number): void {
    batch.measure([SCAN, DTYPES.indexOf(this.slots[0].tensor.dtype), at, count], NON_FINITE_RESULTS, (results) => {
      for (const [kind, found] of [this.nan, this.positive, this.negative].entries()) {
        found.count += results[2 * kind];
        if (results[2 * kind] > 0) found.first = Math.min(found.first, first + results[2 * kind + 1]);
      }
    });
  }
}

export function* compileProbes(
  probes: readonly Probe[],
  context: CompileContext,
  batchBytes: number,
): Generator<Batch> {
  const { layout } = context;
  let batch = new Batch(0);
  for (const probe of probes) {
    const tensors = probe.slots.map((slot) => context.opened.storedOf(slot.tensor));
    const sizes = tensors.map(({ dtype }) => itemSize(dtype));
    const isWide = tensors.some(({ pieces }) => pieces.some(isTransposed));
    const room = (isWide ? layout.wideTileBytes : layout.tileBytes) / 2 ** Math.ceil(Math.log2(tensors.length));
    const places = tensors.map((_, side) => side * room);
    // Tensors of one shape are cut into the same tiles.
    const [lead, ...others] = tensors.map((tensor) => tiles(tensor, room / Math.max(...sizes)));
    let first = 0;
    for (const tile of lead) {
      const count = volume(tile.size);
      for (const [side, own] of [tile, ...others.map((other) => other.next().value as Tile)].entries()) {
        batch.label(probe.slots[side].name);
        compileTile(batch, context, own, sizes[side], places[side]);
        batch.probed += count * sizes[side];
      }
      probe.emit(batch, layout, places, first, count);
      first += count;
      if (batch.probed < batchBytes && batch.code.length < MAX_CODE_LENGTH) continue;
      yield batch;
      batch = new Batch(0);
    }
  }
  if (batch.probed > 0) yield batch;
}
