// CRC-32 without carry-less multiplication.
//
// x^300 + x^155 + x^117 + x^89 + 1 is a multiple of the CRC's polynomial, and so is its square, and that one's square.
// So for words of any power of two in size, clearing a word and XOR-ing it into the words 145, 183, 211 and 300 places
// later leaves the CRC as it was. That folds any input into its last 300 words, and only those go through tables.

import { copyGrid } from "./grid";
import { CRC_HISTORY, CRC_HISTORY_BYTES, CRC_REMAINDER, CRC_TABLES } from "./layout";

const POLYNOMIAL: u32 = 0xedb88320;
const TABLE_BYTES: usize = 1024;
/** Wider words fold a little faster, but leave more for the tables, which short inputs pay for. */
const WORD: usize = 2;
const REACH: usize = 300 * WORD;
/** The reach in whole vectors. */
const SPAN: usize = (REACH + 15) & ~15;
/** How much is folded before the history slides back to its start. */
const BATCH: usize = CRC_HISTORY_BYTES - 2 * SPAN;
const MIN_FOLDED_LENGTH: usize = SPAN + 128;

/** Table n gives the CRC of a byte followed by n zeros. */
function fillTables(): void {
  for (let byte: u32 = 0; byte < 256; byte++) {
    let crc = byte;
    for (let table: usize = 0; table < 16; table++) {
      for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (POLYNOMIAL * (crc & 1));
      store<u32>(CRC_TABLES + table * TABLE_BYTES + 4 * byte, crc);
    }
  }
}
fillTables();

// @inline
function entry(table: usize, byte: u32): u32 {
  return load<u32>(table * TABLE_BYTES + 4 * byte, CRC_TABLES);
}

// @inline
function entriesOfWord(table: usize, word: u32): u32 {
  const low = entry(table + 3, word & 255) ^ entry(table + 2, (word >>> 8) & 255);
  return low ^ (entry(table + 1, (word >>> 16) & 255) ^ entry(table, word >>> 24));
}

function byTables(state: u32, at: usize, length: usize): u32 {
  const end = at + length;
  for (; at + 16 <= end; at += 16) {
    const rest = entriesOfWord(8, load<u32>(at, 4)) ^ entriesOfWord(4, load<u32>(at, 8));
    state = rest ^ entriesOfWord(0, load<u32>(at, 12)) ^ entriesOfWord(12, load<u32>(at) ^ state);
  }
  for (; at < end; at++) state = (state >>> 8) ^ entry(0, (state ^ load<u8>(at)) & 255);
  return state;
}

/** 16 bytes of input plus what earlier words add to them. `oldest` is the folded word 300 places back. */
// @inline
function folded(input: v128, oldest: usize): v128 {
  const far = v128.xor(v128.load(oldest), v128.load(oldest, 89 * WORD));
  const near = v128.xor(v128.load(oldest, 117 * WORD), v128.load(oldest, 155 * WORD));
  return v128.xor(v128.xor(far, input), near);
}

/**
 * The CRC's state after `length` bytes, a multiple of 16 that is more than `SPAN`. If `run` is not 0, the same loads also
 * copy the bytes to `target`, in runs that begin `stride` apart.
 */
// @inline
function byFolding(at: usize, length: usize, target: usize, run: usize, stride: usize): u32 {
  let runEnd = at + run;
  const remainder = at + length - SPAN;
  let oldest = CRC_HISTORY + SPAN - REACH;
  memory.fill(CRC_HISTORY, 0, SPAN);
  // The CRC starts by inverting four bytes, which is what these bytes before the input do to them.
  store<u32>(oldest, 0xffffffff);

  while (true) {
    const end = at + min(remainder - at, BATCH);
    do {
      const stop = run === 0 ? end : min(end, runEnd);
      do {
        const input = v128.load(at);
        if (run !== 0) v128.store(target, input);
        v128.store(oldest, folded(input, oldest), REACH);
        oldest += 16;
        at += 16;
        target += 16;
      } while (at < stop);
      if (run !== 0 && at === runEnd) {
        runEnd += run;
        target += stride - run;
      }
    } while (at < end);
    if (at === remainder) break;
    memory.copy(CRC_HISTORY, CRC_HISTORY + BATCH, SPAN);
    oldest -= BATCH;
  }

  // The last words stay where they are, so they add nothing to one another.
  memory.fill(oldest + REACH, 0, SPAN);
  for (let done: usize = 0; done < SPAN; done += 16) {
    const input = v128.load(at + done);
    v128.store(CRC_REMAINDER + done, folded(input, oldest + done));
    if (run === 0) continue;
    v128.store(target + done, input);
    if (at + done + 16 !== runEnd) continue;
    runEnd += run;
    target += stride - run;
  }
  return byTables(0, CRC_REMAINDER, SPAN);
}

export function crc32(at: usize, length: usize): u32 {
  if (length < MIN_FOLDED_LENGTH) return ~byTables(0xffffffff, at, length);
  const whole = length & ~15;
  return ~byTables(byFolding(at, whole, 0, 0, 0), at + whole, length - whole);
}

export function spreadWithCrc32(target: usize, source: usize, run: usize, rows: usize, stride: usize): u32 {
  const length = run * rows;
  if (length >= MIN_FOLDED_LENGTH && (run & 15) === 0) return ~byFolding(source, length, target, run, stride);
  copyGrid(target, source, run, 1, 0, 0, rows, stride, run);
  return crc32(source, length);
}
