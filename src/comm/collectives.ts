import { type ErrorRecord, RestitchError } from "../errors.ts";
import type { Addressed } from "./collective.ts";
import { checkRank } from "./exchange.ts";
import { failedOn, recordOf } from "./failure.ts";

/** The collectives of a `ProcessGroup` that carry values. Each is one `round`. */
export abstract class Collectives {
  abstract readonly rank: number;
  abstract readonly size: number;

  /** Delivers every rank's `outgoing` values, and gives this rank's in the order of their senders. */
  protected abstract round<T>(operation: string, outgoing: () => Addressed[], ownFailure?: ErrorRecord): Promise<T[]>;

  async barrier(): Promise<void> {
    await this.round("barrier", () => []);
  }

  async broadcast<T>(value: T | undefined, root = 0): Promise<T> {
    const [result] = await this.round<T>(`broadcast from rank ${root}`, () => (this.#isRoot(root) ? [{ value }] : []));
    return result;
  }

  async gather<T>(value: T, root = 0): Promise<T[] | undefined> {
    const values = await this.round<T>(`gather to rank ${root}`, () => [{ value, to: checkRank(root, this.size) }]);
    return this.rank === root ? values : undefined;
  }

  async scatter<T>(values: readonly T[] | undefined, root = 0): Promise<T> {
    const [result] = await this.round<T>(`scatter from rank ${root}`, () => {
      const outgoing = this.#isRoot(root) ? Array.from(values ?? [], (value, to) => ({ value, to })) : [];
      if (this.rank !== root || outgoing.length === this.size) return outgoing;
      throw new RestitchError("invalid", `expected a value for each of ${this.size} ranks, found ${outgoing.length}`);
    });
    return result;
  }

  allGather<T>(value: T): Promise<T[]> {
    return this.round<T>("allGather", () => [{ value }]);
  }

  async collectively<T>(name: string, step: () => T | Promise<T>): Promise<T> {
    let result: T | undefined;
    let cause: unknown;
    let error: ErrorRecord | undefined;
    try {
      result = await step();
    } catch (thrown) {
      cause = thrown;
      error = recordOf(thrown);
    }
    const failures = await this.round<[number, ErrorRecord]>(
      `collectively(${JSON.stringify(name)})`,
      () => (error ? [{ value: [this.rank, error] }] : []),
      error && failedOn(name, [this.rank], error),
    );
    if (failures.length === 0) return result as T;
    const ranks = failures.map(([rank]) => rank);
    const { code, reason, ...details } = failedOn(name, ranks, failures[0][1]);
    throw new RestitchError(code, reason, { ...details, cause });
  }

  #isRoot(root: number): boolean {
    return this.rank === checkRank(root, this.size);
  }
}
