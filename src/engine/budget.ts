import { availableParallelism } from "node:os";
import { RestitchError } from "../errors.ts";

const KiB = 2 ** 10;
const MiB = 2 ** 20;

export const DEFAULT_MEMORY = 64 * MiB;
/** Page-cache copies stop scaling about here, and each thread costs 9 MB and a few descriptors. */
const DEFAULT_MAX_THREADS = 8;
/** A worker costs about as much to start as copying this much. */
const BYTES_PER_THREAD = 32 * MiB;
const MIN_MEMORY = 1 * KiB;
/** Shared among threads, this leaves room under `ulimit -n 128`. */
const OPEN_FILES = 48;

/** What a copy needs beside the tile that it builds. */
export const WORK_AREAS = 3;
/** What each formula, nested in another, adds: its operands, and the work areas for reading them. */
export const AREAS_PER_FORMULA = 3 + WORK_AREAS;

/** The room that a job's computed sources need. */
export interface FormulaNeeds {
  /** How deeply they nest; 0 if there are none. */
  readonly depth: number;
  /** The longest sum in a matrix product, whose terms must fit in a work area. */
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
  readonly openFiles: number;
}

export function threadCount({ threads, memory = DEFAULT_MEMORY }: Resources, jobBytes: number): number {
  if (threads !== undefined && !(Number.isInteger(threads) && threads >= 1)) {
    throw new RestitchError("invalid", `threads must be a whole number from 1, not ${threads}`);
  }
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
  { depth, rank }: FormulaNeeds = { depth: 0, rank: 0 },
): ArenaLayout {
  const areas = WORK_AREAS + depth * AREAS_PER_FORMULA;
  const share = 2 ** Math.floor(Math.log2(memory / arenas));
  const affordable = 2 ** Math.floor(Math.log2(share / 2 / areas));
  const tileBytes = Math.max(64, 2 ** Math.ceil(Math.log2(4 * rank)), Math.min(1 * MiB, affordable));
  const wideTileBytes = Math.max(tileBytes, Math.min(16 * MiB, share / 2));
  const openFiles = Math.max(2, Math.floor(OPEN_FILES / arenas));
  return { tileBytes, wideTileBytes, arenaBytes: wideTileBytes + areas * tileBytes, openFiles };
}
