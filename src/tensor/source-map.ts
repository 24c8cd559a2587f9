import { getOrInsert } from "../collections.ts";
import type { Identity } from "./source.ts";

const PAGE_LENGTH = 256;

/** A value for each source. A tensor's chunks have consecutive ids, so theirs take one slot of an array each. */
export class SourceMap<T> {
  readonly #pages = new Map<number, (T | undefined)[]>();
  readonly #others = new Map<Identity, T>();

  get(identity: Identity): T | undefined {
    if (typeof identity !== "number") return this.#others.get(identity);
    return this.#pages.get(Math.floor(identity / PAGE_LENGTH))?.[identity % PAGE_LENGTH];
  }

  set(identity: Identity, value: T): void {
    if (typeof identity !== "number") this.#others.set(identity, value);
    else this.#pageOf(identity)[identity % PAGE_LENGTH] = value;
  }

  /** For consecutive ids. */
  fill(first: number, count: number, value: T): void {
    for (let id = first; id < first + count; id += PAGE_LENGTH - (id % PAGE_LENGTH))
      this.#pageOf(id).fill(value, id % PAGE_LENGTH, (id % PAGE_LENGTH) + first + count - id);
  }

  #pageOf(id: number): (T | undefined)[] {
    return getOrInsert(this.#pages, Math.floor(id / PAGE_LENGTH), newPage<T>);
  }
}

function newPage<T>(): (T | undefined)[] {
  return new Array(PAGE_LENGTH);
}
