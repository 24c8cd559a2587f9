import { availableParallelism } from "node:os";
import { assertPositiveIntegers, RestitchError } from "../errors.ts";
import { descriptorLimit } from "./address-space.ts";

const KiB = 2 ** 10;
const MiB = 2 ** 20;

export const DEFAULT_MEMORY = 64 * MiB;
/** Page-cache copies stop scaling about here, and each thread costs 9 MB and a few descriptors. */
const DEFAULT_MAX_THREADS = 8;
/** A worker costs about as much to start as copying this much. */
export const BYTES_PER_THREAD = 32 * MiB;
const MIN_MEMORY = 1 * KiB;
/** A job takes an eighth of the process's descriptors, within these bounds. The least leaves room under `ulimit -n 128`. */
const [MIN_OPEN_FILES, MAX_OPEN_FILES] = [48, 4096];
/** One system call costs about as much as copying this much. */
const DEFAULT_MAX_GAP = 8 * KiB;

/** What a copy needs beside the tile that it builds. */
export const WORK_AREAS = 3;
/** What each formula, nested in another, adds: its operands, and the work areas for reading them. */
export const AREAS_PER_FORMULA = 3 + WORK_AREAS;

/** The room that a job's computed sources need. */
export interface FormulaNeeds {
  /** How deeply they nest; 0 if there are none. */
  readonly depth: number;
  /** The most elements that must fit in a work area together, as the terms of a matrix product's sum do. */
  readonly rank: number;
}

/** How much of the machine a job may use. */
export interface Resources {
  /** The most bytes of tensor data to hold at once. The default is 64 MiB. */
  memory?: number;
  /** The most threads to use, the calling one included. The default is one for each core, up to 8. */
  threads?: number;
}

/** The layout of one thread's arena: the tile being built, then the work areas. */
export interface ArenaLayout {
  /** An ordinary tile, and each work area. Tiles of this size stay in the processor's cache. */
  readonly tileBytes: number;
  /** A tile of a transposed tensor, larger so that its reads are not tiny. */
  readonly wideTileBytes: number;
  readonly arenaBytes: number;
  /** How much of its sources an arena's program fetches ahead, into a buffer beside it. */
  readonly aheadBytes: number;
  /** The most unwanted bytes of a file to read through, rather than make another call. */
  readonly maxGap: number;
  /** For each thread. */
  readonly openFiles: number;
}

export function threadCount({ threads, memory = DEFAULT_MEMORY }: Resources, jobBytes: number): number {
  assertPositiveIntegers({ threads });
  if (!(memory >= MIN_MEMORY)) {
    throw new RestitchError("invalid", `memory must be at least ${MIN_MEMORY} bytes, not ${memory}`);
  }
  const byDefault = Math.min(availableParallelism(), DEFAULT_MAX_THREADS, Math.ceil(jobBytes / BYTES_PER_THREAD));
  return Math.max(1, Math.min(threads ?? byDefault, Math.floor(memory / MIN_MEMORY)));
}

/** Lays out `arenas` arenas within `memory` bytes in all. */
export function arenaLayout(
  memory: number,
  arenas: number,
  { threads, formulas, maxGap = DEFAULT_MAX_GAP }: { threads: number; formulas: FormulaNeeds; maxGap?: number },
): ArenaLayout {
  const { depth, rank } = formulas;
  const areas = WORK_AREAS + depth * AREAS_PER_FORMULA;
  const share = 2 ** Math.floor(Math.log2(memory / arenas));
  const affordable = 2 ** Math.floor(Math.log2(share / 2 / areas));
  const tileBytes = Math.max(64, 2 ** Math.ceil(Math.log2(4 * rank)), Math.min(1 * MiB, affordable));
  const wideTileBytes = Math.max(tileBytes, Math.min(16 * MiB, share / 2));
  const arenaBytes = wideTileBytes + areas * tileBytes;
  const descriptors = Math.max(MIN_OPEN_FILES, Math.min(descriptorLimit() / 8, MAX_OPEN_FILES));
  const openFiles = Math.max(2, Math.floor(descriptors / threads));
  return { tileBytes, wideTileBytes, arenaBytes, aheadBytes: Math.min(10 * MiB, share / 2), maxGap, openFiles };
}
