// An index has three records for each chunk. As rows of typed arrays they take a tenth of the memory of objects.
import type { PyValue } from "../../encodings/pickle/values.ts";
import { countObjects } from "../../limits.ts";
import type { Shape } from "../../tensor/box.ts";

const PAGE_BITS = 12;
const IN_PAGE = 2 ** PAGE_BITS - 1;

/** A list of numbers that grows by pages, and so is never copied. */
export class Column {
  length = 0;
  readonly #pages: (Int32Array | Float64Array)[] = [];
  readonly #Page: Int32ArrayConstructor | Float64ArrayConstructor;

  constructor(Page: Int32ArrayConstructor | Float64ArrayConstructor = Int32Array) {
    this.#Page = Page;
  }

  get(row: number): number {
    return this.#pages[row >> PAGE_BITS][row & IN_PAGE];
  }

  set(row: number, value: number): void {
    this.#pages[row >> PAGE_BITS][row & IN_PAGE] = value;
  }

  push(value: number): void {
    if (this.length >> PAGE_BITS === this.#pages.length) this.#pages.push(new this.#Page(IN_PAGE + 1));
    this.set(this.length++, value);
  }

  /** Takes `count` numbers of its own type. */
  append(memory: ArrayBuffer, at: number, count: number): void {
    const values = new this.#Page(memory, at, count);
    for (let done = 0; done < values.length; ) {
      if (this.length >> PAGE_BITS === this.#pages.length) this.#pages.push(new this.#Page(IN_PAGE + 1));
      const part = values.subarray(done, done + IN_PAGE + 1 - (this.length & IN_PAGE));
      this.#pages[this.length >> PAGE_BITS].set(part, this.length & IN_PAGE);
      this.length += part.length;
      done += part.length;
    }
  }

  /** The row of `value` in a column that rises, or -1. */
  search(value: number): number {
    for (let low = 0, high = this.length; low < high; ) {
      const middle = (low + high) >> 1;
      const found = this.get(middle);
      if (found === value) return middle;
      if (found < value) low = middle + 1;
      else high = middle;
    }
    return -1;
  }
}

/** The id of no value. */
export const NO_ID = 0;

/** Gives values the numbers that columns know them by. Equal texts have one id, and so have equal shapes. */
export class Ids {
  readonly values: PyValue[] = [null];
  readonly #texts = new Map<string, number>();
  readonly #shapesByHash = new Map<number, number>();

  add(value: PyValue): number {
    countObjects();
    return this.values.push(value) - 1;
  }

  ofText(text: string): number {
    let id = this.#texts.get(text);
    if (id === undefined) {
      id = this.add(text);
      this.#texts.set(text, id);
    }
    return id;
  }

  ofShape(lengths: Shape): number {
    const count = lengths.length;
    let hash = count;
    for (let axis = 0; axis < count; axis++) {
      hash = Math.imul(hash ^ lengths[axis] ^ (lengths[axis] / 2 ** 32), 0x9e3779b1);
      hash ^= hash >>> 15;
    }
    for (hash >>= 2; ; hash++) {
      const id = this.#shapesByHash.get(hash);
      if (id === undefined) break;
      const known = this.values[id] as number[];
      let axis = 0;
      while (axis < count && known[axis] === lengths[axis]) axis++;
      if (axis === count && known.length === count) return id;
    }
    const id = this.add(lengths.slice());
    this.#shapesByHash.set(hash, id);
    return id;
  }
}

/** `ChunkStorageMetadata` records: the ids of two shapes. */
export class ChunkColumns {
  readonly offset = new Column();
  readonly size = new Column();
  readonly all = [this.offset, this.size];

  push(offset: number, size: number): void {
    this.offset.push(offset);
    this.size.push(size);
  }
}

/** The entries of `storage_data`: a `MetadataIndex` and a `_StorageInfo` each. Names, offsets and files are ids. */
export class ItemColumns {
  readonly name = new Column();
  readonly offset = new Column();
  /** The number of its chunk in its tensor, as far as the writer knew it. */
  readonly hint = new Column();
  readonly file = new Column();
  readonly position = new Column(Float64Array);
  readonly length = new Column(Float64Array);
  readonly all = [this.name, this.offset, this.hint, this.file, this.position, this.length];
  /** By row, for the items that have any. */
  readonly transforms = new Map<number, string[]>();

  push(name: number, offset: number, hint: number, file: number, position: number, length: number): void {
    this.name.push(name);
    this.offset.push(offset);
    this.hint.push(hint);
    this.file.push(file);
    this.position.push(position);
    this.length.push(length);
  }
}

/** Consecutive rows. */
export interface Run {
  readonly kind: "chunks" | "items";
  readonly first: number;
  count: number;
}

/** The records of one index. */
export class Records {
  readonly ids = new Ids();
  readonly chunks = new ChunkColumns();
  readonly items = new ItemColumns();
  /** What stands in the pickle for records that were taken out of it, until their rows are claimed. */
  readonly runs = new Map<PyValue, Run>();

  claim(value: PyValue, kind: Run["kind"]): Run | undefined {
    const run = this.runs.get(value);
    return run?.kind === kind && this.runs.delete(value) ? run : undefined;
  }
}
