// One rank's part of a reshard. Tensors that are cut alike take the same routes, so a move is only three numbers.
import type { Box } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import type { HeldBox } from "../holdings.ts";

/** `dtype` is the target's, so that a cast happens before the transfer. */
export interface MovedTensor {
  readonly name: string;
  readonly dtype: DType;
}

export type Part = Box & { readonly from: HeldBox };

/** A region of this rank's source box `index`, and the ranks that get it. */
export interface SendRoute extends Box {
  readonly index: number;
  readonly ranks: number[];
}

/** A contiguous region of this rank's target box `index`, and where each part of it comes from. */
export interface FillRoute extends Box {
  readonly index: number;
  readonly parts: readonly Part[];
}

type Move<Route> = Route & MovedTensor & { readonly batch: number };
export type Send = Move<SendRoute>;
export type Fill = Move<FillRoute>;

/** Plain data. For each move, `rows` has the numbers of its tensor, its batch and its route. */
export interface MoveTable<Route> {
  readonly routes: Route[];
  readonly rows: number[];
}

const ROW_LENGTH = 3;

/** What rank 0 hands a rank. Between two ranks, sends and the parts they fill are listed in the same order. */
export interface RankTables {
  readonly sends: MoveTable<SendRoute>;
  readonly fills: MoveTable<FillRoute>;
}

/** What all ranks' tables refer to. */
export interface Schedule {
  readonly tensors: readonly MovedTensor[];
  readonly batches: number;
}

export interface RankPlan {
  readonly batches: number;
  readonly sends: Moves<SendRoute>;
  readonly fills: Moves<FillRoute>;
}

export function rankPlan(schedule: Schedule, { sends, fills }: RankTables): RankPlan {
  return { batches: schedule.batches, sends: new Moves(schedule, sends), fills: new Moves(schedule, fills) };
}

/** They become objects as they are asked for. */
class Moves<Route> {
  readonly #schedule: Schedule;
  readonly #table: MoveTable<Route>;

  constructor(schedule: Schedule, table: MoveTable<Route>) {
    this.#schedule = schedule;
    this.#table = table;
  }

  get length(): number {
    return this.#table.rows.length / ROW_LENGTH;
  }

  *[Symbol.iterator](): Generator<Move<Route>> {
    for (let row = 0; row < this.length; row++) yield this.#at(row);
  }

  /** Gives a batch's moves. */
  byBatch(): (batch: number) => Move<Route>[] {
    const rows = Array.from({ length: this.#schedule.batches }, (): number[] => []);
    for (let row = 0; row < this.length; row++) rows[this.#table.rows[row * ROW_LENGTH + 1]].push(row);
    return (batch) => rows[batch].map((row) => this.#at(row));
  }

  #at(row: number): Move<Route> {
    const [tensor, batch, route] = this.#table.rows.slice(row * ROW_LENGTH, (row + 1) * ROW_LENGTH);
    return { ...this.#table.routes[route], ...this.#schedule.tensors[tensor], batch };
  }
}
