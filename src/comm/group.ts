import { type ErrorRecord, RestitchError } from "../errors.ts";
import { Channel } from "./channel.ts";
import { type Addressed, route, spread } from "./collective.ts";
import { Collectives } from "./collectives.ts";
import { checkBytes, checkRank, runExchange } from "./exchange.ts";
import type { Exchange, ProcessGroup } from "./process-group.ts";

/** The process group of every back end. */
export class Group extends Collectives implements ProcessGroup {
  readonly rank: number;
  readonly size: number;
  readonly #channel: Channel;
  readonly #shutDown: (() => void | Promise<void>) | undefined;
  #closing: Promise<void> | undefined;

  constructor(channel: Channel, shutDown?: () => void | Promise<void>) {
    super();
    this.rank = channel.rank;
    this.size = channel.size;
    this.#channel = channel;
    this.#shutDown = shutDown;
  }

  protected round<T>(operation: string, outgoing: () => Addressed[], ownFailure?: ErrorRecord): Promise<T[]> {
    return this.#channel.run(operation, async () => route<T>(this.#channel, outgoing()), ownFailure);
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
