// Repeats a request that has just succeeded, for another range. That needs no SDK and no credentials, so any thread can
// do it. Nothing here retries or explains: whatever goes wrong, the storage's own `read` is asked for the same bytes.
//
// `node:http` allocates a buffer for every 64 KiB that arrives, and collecting those costs more than all other work of a
// conversion. So the one kind of answer that is expected is read from the socket straight into its place.
import type { Socket } from "node:net";
import { type Limiter, limiter } from "../../concurrency.ts";
import type { RangeRequest } from "../../tensor/source.ts";
import { versionOf } from "./latest-request.ts";

const IDLE_TIMEOUT_MS = 60_000;
const MAX_HEAD_BYTES = 2 ** 14;
const END_OF_HEAD = "\r\n\r\n";

/** The connections of one thread, for one job. */
export class Connections {
  readonly #limit: number;
  readonly #inTurn: Limiter;
  readonly #idle: Connection[] = [];
  #busy = 0;

  constructor(limit: number) {
    this.#limit = limit;
    this.#inTurn = limiter(limit);
  }

  /** Fills `into`, or throws. */
  read(request: RangeRequest, into: Uint8Array, position: number): Promise<void> {
    return this.#inTurn(async () => {
      const index = this.#idle.findLastIndex(({ origin, isOpen }) => isOpen && origin === request.origin);
      const connection = index < 0 ? new Connection(request.origin) : this.#idle.splice(index, 1)[0];
      if (++this.#busy + this.#idle.length > this.#limit) this.#idle.shift()?.close();
      await connection.read(request, into, position).finally(() => this.#busy--);
      this.#idle.push(connection);
    });
  }

  close(): void {
    for (const connection of this.#idle.splice(0)) connection.close();
  }
}

interface Exchange {
  readonly into: Uint8Array;
  readonly accepts: (head: string) => boolean;
  readonly settle: (error?: Error) => void;
  /** How much of `into` is filled, once the answer's head has passed. */
  filled?: number;
}

class Connection {
  readonly origin: string;
  isOpen = true;
  #socket: Socket | undefined;
  readonly #head = Buffer.allocUnsafe(MAX_HEAD_BYTES);
  #headLength = 0;
  #exchange: Exchange | undefined;

  constructor(origin: string) {
    this.origin = origin;
  }

  async read(request: RangeRequest, into: Uint8Array, position: number): Promise<void> {
    const socket = this.#socket ?? (await this.#connect());
    const range = `${position}-${position + into.length - 1}`;
    const headers = Object.entries({ ...request.headers, range: `bytes=${range}` });
    const lines = [`GET ${request.path} HTTP/1.1`, ...headers.map(([name, value]) => `${name}: ${value}`)];
    await new Promise<void>((resolve, reject) => {
      const accepts = (head: string): boolean => isAnswerTo(request, range, into.length, head);
      this.#exchange = { into, accepts, settle: (error) => (error ? reject(error) : resolve()) };
      socket.write(lines.join("\r\n") + END_OF_HEAD, "latin1");
    });
  }

  close(error = new Error("the connection closed")): void {
    this.isOpen = false;
    this.#socket?.destroy();
    this.#exchange?.settle(error);
    this.#exchange = undefined;
  }

  async #connect(): Promise<Socket> {
    const { protocol, hostname, port } = new URL(this.origin);
    const [net, tls] = [await import("node:net"), protocol === "https:" ? await import("node:tls") : undefined];
    const host = hostname.replace(/^\[|\]$/g, "");
    const onread = { buffer: () => this.#room(), callback: (count: number) => this.#take(count) };
    const options = { host, port: Number(port || (tls ? 443 : 80)), onread };
    this.#socket = tls?.connect({ ...options, servername: net.isIP(host) ? undefined : host }) ?? net.connect(options);
    this.#socket.setNoDelay().setTimeout(IDLE_TIMEOUT_MS, () => this.close());
    return this.#socket.on("error", (error) => this.close(error)).on("close", () => this.close());
  }

  /** Where the next bytes from the socket go. */
  #room(): Uint8Array {
    const { into, filled } = this.#exchange ?? {};
    return into && filled !== undefined ? into.subarray(filled) : this.#head.subarray(this.#headLength);
  }

  #take(count: number): boolean {
    const exchange = this.#exchange;
    if (exchange?.filled !== undefined) exchange.filled += count;
    else if (!exchange || !this.#takeHead(exchange, count)) this.close(new Error("the answer is not the one expected"));
    if (exchange && exchange.filled === exchange.into.length) {
      this.#exchange = undefined;
      exchange.settle();
    }
    return true;
  }

  /** Says whether all is well so far. */
  #takeHead(exchange: Exchange, count: number): boolean {
    const received = this.#head.subarray(0, this.#headLength + count);
    const end = received.indexOf(END_OF_HEAD);
    this.#headLength = end < 0 && received.length < MAX_HEAD_BYTES ? received.length : 0;
    if (end < 0) return this.#headLength > 0;
    const [head, body] = [received.toString("latin1", 0, end), received.subarray(end + END_OF_HEAD.length)];
    if (body.length > exchange.into.length || !exchange.accepts(head)) return false;
    exchange.into.set(body);
    exchange.filled = body.length;
    // The server will take no other request on this connection.
    if (/^HTTP\/1\.0|^connection: *close/im.test(head)) this.isOpen = false;
    return true;
  }
}

/** Whether exactly the bytes of `range` follow `head`, plain, and from the same version of the file. */
function isAnswerTo({ size, version }: RangeRequest, range: string, length: number, head: string): boolean {
  const fields = Array.from(head.matchAll(/^([\w-]+):(.*)$/gm), ([, name, value]) => [
    name.toLowerCase(),
    value.trim(),
  ]);
  const headers: Record<string, string | undefined> = Object.fromEntries(fields);
  return (
    /^HTTP\/1\.[01] 206\b/.test(head) &&
    headers["content-range"] === `bytes ${range}/${size}` &&
    headers["content-length"] === String(length) &&
    headers["transfer-encoding"] === undefined &&
    (headers["content-encoding"] ?? "identity") === "identity" &&
    versionOf({ headers }) === version
  );
}
