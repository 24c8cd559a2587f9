// The entries of an index that is being written, with their chunks in columns.
import { getOrInsert } from "../../collections.ts";
import { RestitchError } from "../../errors.ts";
import { fitsIn, formatBox, formatShape, type Shape } from "../../tensor/box.ts";
import { ChunkColumns, Column, Ids } from "./columns.ts";
import type { Chunk, IndexEntry, ItemPlace } from "./index-file.ts";

/** A name's entry, as it was first given, and the rows of all its chunks. */
interface Listed {
  entry?: IndexEntry;
  firstRow: number;
  lastRow: number;
}

const NO_ROW = -1;

export class IndexTable {
  readonly #listed = new Map<string, Listed>();
  readonly #ids = new Ids();
  readonly #boxes = new ChunkColumns();
  readonly #file = new Column();
  readonly #position = new Column(Float64Array);
  readonly #length = new Column(Float64Array);
  /** The row of the same tensor's next chunk. */
  readonly #next = new Column();

  /** Gives a name its place in the order, if it has none yet. */
  reserve(name: string): Listed {
    return getOrInsert(this.#listed, name, () => ({ firstRow: NO_ROW, lastRow: NO_ROW }));
  }

  /** A tensor's chunks join those that were given under its name before. */
  add(given: IndexEntry): void {
    const listed = this.reserve(given.name);
    const entry = listed.entry?.kind === "tensor" && given.kind === "tensor" ? listed.entry : given;
    if (entry !== listed.entry) Object.assign(listed, { entry, firstRow: NO_ROW });
    if (entry.kind !== "tensor" || given.kind !== "tensor") return;
    for (const chunk of given.chunks.slice()) {
      if (!fitsIn(chunk, entry.shape)) {
        const reason = `its chunk ${formatBox(chunk)} does not fit its shape ${formatShape(entry.shape)}`;
        throw new RestitchError("invalid", reason, { tensor: entry.name });
      }
      const row = this.#push(chunk);
      if (listed.firstRow === NO_ROW) listed.firstRow = row;
      else this.#next.set(listed.lastRow, row);
      listed.lastRow = row;
    }
  }

  /** Asking an entry for its chunks makes objects of them. */
  entries(): IndexEntry[] {
    return [...this.#listed.values()].flatMap(({ entry, firstRow }) => {
      if (entry?.kind !== "tensor") return entry ?? [];
      const chunks = (): Chunk[] => this.#chunksFrom(firstRow);
      return {
        ...entry,
        get chunks(): Chunk[] {
          return chunks();
        },
      };
    });
  }

  #push({ offset, size, place }: Chunk): number {
    const { file, position, length } = place as ItemPlace;
    this.#boxes.push(this.#ids.ofShape(offset), this.#ids.ofShape(size));
    this.#file.push(this.#ids.ofText(file));
    this.#position.push(position);
    this.#length.push(length);
    this.#next.push(NO_ROW);
    return this.#next.length - 1;
  }

  #chunksFrom(first: number): Chunk[] {
    const { values } = this.#ids;
    const chunks: Chunk[] = [];
    for (let row = first; row !== NO_ROW; row = this.#next.get(row)) {
      const file = values[this.#file.get(row)] as string;
      chunks.push({
        offset: values[this.#boxes.offset.get(row)] as Shape,
        size: values[this.#boxes.size.get(row)] as Shape,
        place: { file, position: this.#position.get(row), length: this.#length.get(row) },
      });
    }
    return chunks;
  }
}
