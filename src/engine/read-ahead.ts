// Fetches what a program is about to read into a buffer: neighbouring ranges in one call, and many calls at once.
import { mapConcurrently } from "../concurrency.ts";
import { mergeRanges, type Span } from "../storage/bytes.ts";
import type { ByteAddress, Descriptors } from "../storage/descriptors.ts";
import { callsAreSlow } from "../storage/file-calls.ts";
import type { ByteSource, FileAddress } from "../tensor/source.ts";
import type { ArenaLayout } from "./budget.ts";
import { type Program, READ, WIDTHS } from "./program.ts";

/** Where calls are quick, a longer read goes straight into the arena: copying it again would cost more than its call. */
const SHORT_READ_BYTES = 2 ** 14;

/** A file gains more from several calls in flight than from longer ones. */
const FILE_SPAN_BYTES = 2 ** 20;

/** Each holds a decoder's buffers while it is read. */
const SERIAL_SOURCES_AT_ONCE = 4;

/** A source with no address. */
export type Awaited = Pick<ByteSource, "read" | "cheapGap" | "serial" | "stage">;

/** The read instruction at `at`. */
interface Read {
  readonly bytes: FileAddress | Awaited;
  readonly position: number;
  readonly length: number;
  readonly at: number;
}

/** The failure of the instruction at `at`. */
export class FailedRead extends Error {
  readonly at: number;

  constructor(cause: unknown, at: number) {
    super("a read failed", { cause });
    this.at = at;
  }
}

export class ReadAhead {
  readonly #layout: ArenaLayout;
  readonly #files: Descriptors;
  #buffer = new Uint8Array(0);

  constructor(layout: ArenaLayout, files: Descriptors) {
    this.#layout = layout;
    this.#files = files;
  }

  /**
   * Fetches for the instructions from `from` on, as far as the buffer allows. `run` is told where they end, and what
   * they now read from, which is the endpoint after the program's own.
   */
  async fetch<T>(
    { code, endpoints }: Program,
    awaited: readonly (Awaited | undefined)[],
    from: number,
    run: (to: number, fetched: ByteAddress) => T,
  ): Promise<T> {
    const longest = callsAreSlow() ? Number.POSITIVE_INFINITY : SHORT_READ_BYTES;
    const reads: Read[] = [];
    let to = from;
    for (let wanted = 0; to < code.length; to += WIDTHS[code[to]]) {
      if (code[to] !== READ) continue;
      const [address, length] = [endpoints[code[to + 1]], code[to + 3]];
      const bytes = address ? "path" in address && length <= longest && address : awaited[code[to + 1]];
      if (!bytes) continue;
      if (wanted > 0 && wanted + length > this.#layout.aheadBytes) break;
      wanted += length;
      reads.push({ bytes, position: code[to + 2], length, at: to });
    }

    const fetches = new Map<unknown, [Span<Read>, Uint8Array][]>();
    let filled = 0;
    const spans = this.#spansOf(reads);
    for (const span of spans) {
      for (const { at, position } of span.members) {
        code[at + 1] = endpoints.length;
        code[at + 2] = filled + position - span.position;
      }
      // A file's spans share its descriptor, and those of a serial source take turns.
      const key = "path" in span.bytes || span.bytes.serial ? span.bytes : span;
      const parts = fetches.get(key) ?? [];
      parts.push([span, this.#buffer.subarray(filled, filled + span.length)]);
      fetches.set(key, parts);
      filled += span.length;
    }
    const source = spans[0]?.bytes;
    if (source && "stage" in source && source.stage && spans.every(({ bytes }) => bytes === source)) {
      return source
        .stage(spans, (address) => run(to, address))
        .catch((error) => Promise.reject(new FailedRead(error, reads[0].at)));
    }
    const atOnce = reads.some(({ bytes }) => "serial" in bytes && bytes.serial) ? SERIAL_SOURCES_AT_ONCE : undefined;
    await mapConcurrently([...fetches.values()], (parts) => this.#fill(parts), atOnce);
    return run(to, { buffer: this.#buffer.buffer, byteOffset: 0 });
  }

  /** Merges reads, and makes room for them. */
  #spansOf(reads: readonly Read[]): Span<Read>[] {
    const { aheadBytes, maxGap } = this.#layout;
    const lengthOf = (spans: Span<Read>[]): number => spans.reduce((sum, { length }) => sum + length, 0);
    const limit = reads.every(({ bytes }) => "path" in bytes) ? FILE_SPAN_BYTES : aheadBytes;
    let spans = mergeRanges(reads, limit, (bytes) => ("path" in bytes ? maxGap : (bytes.cheapGap ?? 0)));
    if (lengthOf(spans) > 2 * aheadBytes) spans = mergeRanges(reads, limit, () => 0);
    if (!callsAreSlow()) spans = spans.filter(({ bytes, members }) => members.length > 1 || !("path" in bytes));
    // Pages that are never filled take no memory.
    if (this.#buffer.length < lengthOf(spans)) this.#buffer = new Uint8Array(Math.max(lengthOf(spans), 2 * aheadBytes));
    return spans;
  }

  async #fill(parts: [Span<Read>, Uint8Array][]): Promise<void> {
    const [[{ bytes, members }]] = parts;
    const readFrom = (source: Awaited): Promise<unknown> =>
      mapConcurrently(parts, ([{ position }, into]) => source.read(into, position), source.serial ? 1 : undefined);
    try {
      await ("path" in bytes ? this.#files.lend(bytes, readFrom) : readFrom(bytes));
    } catch (error) {
      throw new FailedRead(error, members[0].at);
    }
  }
}
