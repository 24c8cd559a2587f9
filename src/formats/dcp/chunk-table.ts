// The chunks of an index's tensors, each joined to its item.
import { getOrInsert } from "../../collections.ts";
import type { Box, Shape } from "../../tensor/box.ts";
import { Column, Ids, type ItemColumns, type Records } from "./columns.ts";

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

/** The ids of each chunk's offset and size, in turn. Tensors that are sharded alike have the very same list. */
export type Sharding = readonly number[];

/** The rows of one tensor's chunks. */
export interface Rows {
  readonly first: number;
  readonly count: number;
  readonly sharding: Sharding;
}

export class ChunkTable {
  readonly #values: Ids["values"];
  readonly #items: ItemColumns;
  readonly #shardings = new Ids();
  /** Each chunk's row in `#items`, or -1. */
  readonly #itemRows = new Column();
  /** For the tensors whose items have wrong hints or none. */
  readonly #numbersByOffset = new Map<Sharding, Map<number, number>>();

  constructor({ ids, items }: Records) {
    this.#values = ids.values;
    this.#items = items;
  }

  addTensor(given: Sharding): Rows {
    const [first, count] = [this.#itemRows.length, given.length / 2];
    for (let number = 0; number < count; number++) this.#itemRows.push(-1);
    return { first, count, sharding: this.#shardings.values[this.#shardings.ofShape(given)] as Sharding };
  }

  /** Gives an item to the one of these chunks that has its offset, if any has. */
  join(rows: Rows, item: number): void {
    const offset = this.#items.offset.get(item);
    // The chunk's number is only a hint, but one that is nearly always right.
    const hint = this.#items.hint.get(item);
    const isRight = hint >= 0 && hint < rows.count && rows.sharding[2 * hint] === offset;
    const number = isRight ? hint : this.#byOffset(rows).get(offset);
    if (number !== undefined) this.#itemRows.set(rows.first + number, item);
  }

  endJoining(): void {
    this.#numbersByOffset.clear();
  }

  /** A new object at each call. */
  chunkAt({ first, sharding }: Rows, number: number): Chunk {
    const item = this.#itemRows.get(first + number);
    return {
      offset: this.#values[sharding[2 * number]] as Shape,
      size: this.#values[sharding[2 * number + 1]] as Shape,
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

  #byOffset({ sharding, count }: Rows): Map<number, number> {
    const entry = (_: unknown, number: number): [number, number] => [sharding[2 * number], number];
    return getOrInsert(this.#numbersByOffset, sharding, () => new Map(Array.from({ length: count }, entry)));
  }
}
