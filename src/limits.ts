// How much a file may ask of us. Each limit lies well above real use, and docs/guarantees.md lists them all.
import { RestitchError } from "./errors.ts";

const MiB = 2 ** 20;
const GiB = 2 ** 30;

// Parts that are read whole.

/** The safetensors library refuses a longer header. */
export const MAX_HEADER_BYTES = 100_000_000;
/** A DCP index of a million chunks takes about 230 MiB. */
export const MAX_INDEX_BYTES = 2 * GiB - 1;
/** Of a pickle, apart from tensor data. */
export const MAX_PICKLE_BYTES = GiB;
/** Room for several million zip entries. */
export const MAX_DIRECTORY_BYTES = 512 * MiB;
/** Of a config, an index in JSON, a tracker or rules. */
export const MAX_TEXT_BYTES = 256 * MiB;

// Decompression.

/** A compressed pickle may grow this many times, or to `FREE_DECODED_BYTES` if that is more. */
export const MAX_COMPRESSION_RATIO = 200;
/** What any compressed item may decode to, beyond the size that its index declares. */
export const FREE_DECODED_BYTES = 16 * MiB;

// What a pickle or a JSON text stands for.

/** Python's own recursion limit keeps it from writing anything deeper. */
export const MAX_NESTING = 1000;
/** Of the dicts and lists that tensors lie in. */
export const MAX_STATE_DEPTH = 200;
export const MAX_ENTRIES = 20_000_000;
/** About 20,000 digits, where Python itself prints 4,300. */
export const MAX_INTEGER_BYTES = 2 ** 13;
/** With each shared value written out in full, a pickle may be this many times its size, and `FREE_EXPANSION` more. */
export const MAX_EXPANSION_RATIO = 16;
export const FREE_EXPANSION = 64 * MiB;
/** How many values may be listed a second time, because the container that they are in is shared. */
export const MAX_REPEATS = 2 ** 19;
/** Of Node's heap. Work stops here, since a process that runs out is ended with no error to catch. */
const MAX_HEAP_SHARE = 0.8;
/** The part of the heap's limit that is kept for new objects, and cannot hold lasting ones. */
const YOUNG_GENERATION_BYTES = 48 * MiB;
/** So many small objects take a few megabytes. */
const OBJECTS_PER_HEAP_CHECK = 2 ** 12;

// What a checkpoint declares.

/** As in numpy. */
export const MAX_AXES = 64;
/** Of one piece. Proving that pieces tile a shape costs twice as much for each axis that they are cut along. */
export const MAX_CUT_AXES = 12;
/** How much larger than its storage a tensor may be, as it is after `expand`. */
export const MAX_BROADCAST_BYTES = 64 * GiB;
/** Far beyond any cluster. Ranks are listed one by one, so a damaged count must not be believed. */
export const MAX_RANKS = 2 ** 20;

/** `reason` gives the limit. */
export function overLimit(reason: string, file?: string): RestitchError {
  return new RestitchError("unsupported", reason, {
    file,
    hint: "That is beyond restitch's limits, and no real checkpoint is known to need it",
  });
}

/** One byte of a file can make an object of two hundred, so no limit on its length keeps it within the heap. */
export function assertHeapLeft(needed = 0, file?: string): void {
  const v8 = process.getBuiltinModule("node:v8");
  const limit = v8.getHeapStatistics().heap_size_limit - YOUNG_GENERATION_BYTES;
  const lasting = v8.getHeapSpaceStatistics().filter(({ space_name }) => space_name !== "new_space");
  if (lasting.reduce((sum, space) => sum + space.space_used_size, needed) <= MAX_HEAP_SHARE * limit) return;
  throw new RestitchError("unsupported", `the job does not fit in Node's heap of ${Math.round(limit / MiB)} MB`, {
    file,
    hint: "If the input is sound, raise that with NODE_OPTIONS=--max-old-space-size=MEGABYTES",
  });
}

let objectsUntilCheck = OBJECTS_PER_HEAP_CHECK;

/** For code that makes an object for each piece, rank or value. It checks the heap now and then. */
export function countObjects(count = 1): void {
  objectsUntilCheck -= count;
  if (objectsUntilCheck > 0) return;
  objectsUntilCheck = OBJECTS_PER_HEAP_CHECK;
  assertHeapLeft();
}
