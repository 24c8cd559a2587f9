// A pickle of a few hundred bytes can stand for a vast tree, by referring to the same values again and again.
// Measuring that once, here, lets everything that walks a value be simple.
import { FREE_EXPANSION, MAX_EXPANSION_RATIO, MAX_NESTING, overLimit } from "../../limits.ts";
import { PyGlobal, type PyValue, referencesOf } from "./values.ts";

/** What a value counts for, apart from its content. */
const VALUE_BYTES = 8;

/** A value that a pickle refers to again, and how many more times. */
export interface Shared {
  readonly value: PyValue;
  repeats: number;
}

export class Expansion {
  readonly #limit: number;
  readonly #shared: Shared[] = [];
  #spent = 0;

  constructor(pickledBytes: number) {
    this.#limit = FREE_EXPANSION + MAX_EXPANSION_RATIO * pickledBytes;
  }

  share(value: PyValue): Shared {
    const shared = { value, repeats: 0 };
    this.#shared.push(shared);
    return shared;
  }

  spend(bytes: number): void {
    this.#spent += bytes;
    if (this.#spent > this.#limit) throw overLimit(`the pickle's shared values expand to over ${this.#limit} bytes`);
  }

  /** Refuses a `root` that would be too large with nothing in it shared. */
  check(root: PyValue): void {
    const sizes = new Map<PyValue, number>();
    const copies = this.#shared.reduce((sum, { value, repeats }) => sum + repeats * sizeOf(value, sizes, 0), 0);
    // Looking at the shared values alone spares a walk over a large index. It overrates a child's link to its parent.
    if (!(this.#spent + copies <= this.#limit)) this.spend(sizeOf(root, new Map(), 0));
  }
}

/** A reference that closes a cycle is not followed. */
function sizeOf(value: PyValue, sizes: Map<PyValue, number>, depth: number): number {
  if (typeof value === "string" || value instanceof Uint8Array) return VALUE_BYTES + value.length;
  if (typeof value === "bigint") return VALUE_BYTES + value.toString(16).length;
  if (value instanceof PyGlobal) return VALUE_BYTES + value.path.length;
  if (typeof value !== "object" || value === null) return VALUE_BYTES;
  let size = sizes.get(value);
  if (size !== undefined) return size;
  // An object takes two steps: to its arguments, and into them.
  if (depth > 2 * MAX_NESTING) throw overLimit(`the pickle is nested over ${MAX_NESTING} deep`);
  size = VALUE_BYTES;
  sizes.set(value, size);
  for (const part of referencesOf(value)) size += sizeOf(part, sizes, depth + 1);
  sizes.set(value, size);
  return size;
}
