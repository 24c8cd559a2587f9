// The chunks of an index's tensors, each joined to its item.
import { getOrInsert } from "../../collections.ts";
import type { Box, Shape } from "../../tensor/box.ts";
import { ChunkColumns, Column, type Ids, type ItemColumns, type Records } from "./columns.ts";

/** Where an item's bytes are. */
export interface ItemPlace {
  readonly file: string;
  readonly position: number;
  readonly length: number;
  /** Such as `stream.zstd/1`. */
  readonly transforms?: readonly string[];
}

export interface Chunk extends Box {
  /** Missing where the index lists a chunk and no item for it. */
  readonly place: ItemPlace | undefined;
}

/** The rows of one tensor's chunks. */
export interface Rows {
  readonly first: number;
  readonly count: number;
}

export class ChunkTable {
  readonly #values: Ids["values"];
  readonly #items: ItemColumns;
  readonly #boxes = new ChunkColumns();
  /** Each chunk's row in `#items`, or -1. */
  readonly #itemRows = new Column();
  /** For the tensors whose items have wrong hints or none. */
  readonly #rowsByOffset = new Map<Rows, Map<number, number>>();

  constructor({ ids, items }: Records) {
    this.#values = ids.values;
    this.#items = items;
  }

  get length(): number {
    return this.#itemRows.length;
  }

  /** Takes the ids of two shapes. */
  push(offset: number, size: number): void {
    this.#boxes.push(offset, size);
    this.#itemRows.push(-1);
  }

  /** Gives an item to the one of these chunks that has its offset, if any has. */
  join(rows: Rows, item: number): void {
    const offsets = this.#boxes.offset;
    const offset = this.#items.offset.get(item);
    // The chunk's number is only a hint, but one that is nearly always right.
    const hint = this.#items.hint.get(item);
    const isRight = hint >= 0 && hint < rows.count && offsets.get(rows.first + hint) === offset;
    const row = isRight ? rows.first + hint : this.#byOffset(rows).get(offset);
    if (row !== undefined) this.#itemRows.set(row, item);
  }

  endJoining(): void {
    this.#rowsByOffset.clear();
  }

  /** A new object at each call. */
  chunkAt(row: number): Chunk {
    const item = this.#itemRows.get(row);
    return {
      offset: this.#values[this.#boxes.offset.get(row)] as Shape,
      size: this.#values[this.#boxes.size.get(row)] as Shape,
      place: item < 0 ? undefined : this.placeOf(item),
    };
  }

  /** Of all items, each once. */
  files(): string[] {
    const { file } = this.#items;
    const ids = new Set<number>();
    for (let item = 0; item < file.length; item++) ids.add(file.get(item));
    return Array.from(ids, (id) => this.#values[id] as string);
  }

  placeOf(item: number): ItemPlace {
    const { file, position, length, transforms } = this.#items;
    return {
      file: this.#values[file.get(item)] as string,
      position: position.get(item),
      length: length.get(item),
      transforms: transforms.get(item),
    };
  }

  #byOffset(rows: Rows): Map<number, number> {
    const entry = (_: unknown, at: number): [number, number] => [
      this.#boxes.offset.get(rows.first + at),
      rows.first + at,
    ];
    return getOrInsert(this.#rowsByOffset, rows, () => new Map(Array.from({ length: rows.count }, entry)));
  }
}
