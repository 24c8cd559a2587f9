import { type ErrorRecord, RestitchError } from "../errors.ts";
import { Channel } from "./channel.ts";
import { route, spread } from "./collective.ts";
import { checkBytes, checkRank, runExchange } from "./exchange.ts";
import { failedOn, recordOf } from "./failure.ts";
import type { Exchange, ProcessGroup } from "./process-group.ts";

/** The process group of every back end. */
export class Group implements ProcessGroup {
  readonly rank: number;
  readonly size: number;
  readonly #channel: Channel;
  readonly #shutDown: (() => void | Promise<void>) | undefined;
  #closing: Promise<void> | undefined;

  constructor(channel: Channel, shutDown?: () => void | Promise<void>) {
    this.rank = channel.rank;
    this.size = channel.size;
    this.#channel = channel;
    this.#shutDown = shutDown;
  }

  async barrier(): Promise<void> {
    await this.#channel.run("barrier", () => route(this.#channel, []));
  }

  broadcast<T>(value: T | undefined, root = 0): Promise<T> {
    return this.#channel.run(`broadcast from rank ${root}`, async () => {
      const [result] = await route<T>(this.#channel, this.#isRoot(root) ? [{ value }] : []);
      return result;
    });
  }

  gather<T>(value: T, root = 0): Promise<T[] | undefined> {
    return this.#channel.run(`gather to rank ${root}`, async () => {
      const isRoot = this.#isRoot(root);
      const values = await route<T>(this.#channel, [{ value, to: root }]);
      return isRoot ? values : undefined;
    });
  }

  scatter<T>(values: readonly T[] | undefined, root = 0): Promise<T> {
    return this.#channel.run(`scatter from rank ${root}`, async () => {
      const outgoing = this.#isRoot(root) ? Array.from(values ?? [], (value, to) => ({ value, to })) : [];
      if (this.rank === root && outgoing.length !== this.size) {
        throw new RestitchError("invalid", `expected a value for each of ${this.size} ranks, found ${outgoing.length}`);
      }
      const [result] = await route<T>(this.#channel, outgoing);
      return result;
    });
  }

  allGather<T>(value: T): Promise<T[]> {
    return this.#channel.run("allGather", () => route<T>(this.#channel, [{ value }]));
  }

  broadcastBytes(bytes: Uint8Array, root = 0): Promise<void> {
    return this.#channel.run(`broadcastBytes of ${bytes?.byteLength} bytes from rank ${root}`, async () => {
      checkRank(root, this.size);
      checkBytes(bytes);
      await route(this.#channel, []);
      await spread(this.#channel, bytes, root);
    });
  }

  exchange(exchange: Exchange): Promise<void> {
    return this.#channel.run("exchange", () => runExchange(this.#channel, exchange));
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
    const failures = await this.#channel.run(
      `collectively(${JSON.stringify(name)})`,
      () => route<[number, ErrorRecord]>(this.#channel, error ? [{ value: [this.rank, error] }] : []),
      error && failedOn(name, [this.rank], error),
    );
    if (failures.length === 0) return result as T;
    const ranks = failures.map(([rank]) => rank);
    const { code, reason, ...details } = failedOn(name, ranks, failures[0][1]);
    throw new RestitchError(code, reason, { ...details, cause });
  }

  split(color: number | string, order = 0): Promise<ProcessGroup> {
    return this.#subgroup("split", color, order);
  }

  duplicate(): Promise<ProcessGroup> {
    return this.#subgroup("duplicate", 0, 0);
  }

  abort(error: unknown): void {
    this.#channel.abort(error);
  }

  close(): Promise<void> {
    this.#channel.leave();
    this.#closing ??= Promise.resolve(this.#shutDown?.());
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #isRoot(root: number): boolean {
    checkRank(root, this.size);
    return this.rank === root;
  }

  async #subgroup(operation: string, color: number | string, order: number): Promise<ProcessGroup> {
    const { endpoint } = this.#channel;
    const own = { color, order, process: endpoint.transport.rank, port: endpoint.reserve() };
    try {
      const all = await this.#channel.run(operation, async () => {
        if (!(typeof color === "string" || Number.isFinite(color)) || !Number.isFinite(order)) {
          throw new RestitchError("invalid", "the color must be a string or a number, and the order a number");
        }
        return route<typeof own>(this.#channel, [{ value: own }]);
      });
      const members = all.filter((member) => member.color === color).sort((a, b) => a.order - b.order);
      const addresses = members.map(({ process, port }, rank) => ({ rank, process, port }));
      const rank = members.indexOf(all[this.rank]);
      return new Group(new Channel(endpoint, rank, members.length, (other) => addresses[other]));
    } catch (error) {
      endpoint.release(own.port);
      throw error;
    }
  }
}
