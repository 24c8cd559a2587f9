// State that another process holds, as a Python trainer does for its sidecar.
import type { PyValue } from "../../encodings/pickle/values.ts";
import type { Slot } from "../../engine/plan.ts";
import type { ReadOptions } from "../../engine/read.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import type { Shape } from "../../tensor/box.ts";
import type { DType } from "../../tensor/dtype.ts";
import type { ByteRange } from "../../tensor/source.ts";

/** A tensor's row-major bytes, and where they belong. */
export type Read = Slot & { into: MemoryRange };

/**
 * How its bytes and values are reached. Its leaves hold Python values as they are, and of a part's `memory` only the
 * offset and the length count: they say where it lies among the other process's parts, laid end to end.
 */
export interface RemoteAccess {
  /** Copies parts to where they last until the next call, and gives what the engine can read them from. */
  copy(parts: readonly MemoryRange[]): Promise<ByteRange[]>;
  fill(reads: readonly Read[], options: ReadOptions): Promise<void>;
  /** Hands over the values that a load found, to be checked. Gives the names that turn out to be missing in them. */
  prepare(values: ReadonlyMap<string, PyValue>, missing: readonly string[]): Promise<string[]>;
}

/** An entry of a stored optimizer, by which a fresh one knows what to allocate. A plain value has no type. */
export interface StoredEntry {
  readonly name: string;
  readonly dtype?: DType;
  readonly shape?: Shape;
}
