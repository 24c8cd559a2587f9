import { TILE_BYTES, TILE_LINES, transpose } from "./transpose";

/** From this many bytes on, `memory.copy` is worth its call. */
const LONG_RUN: usize = 256;
/** A row with fewer runs than this costs more to start than to copy. */
const FEW_COLUMNS: usize = 8;

/** Copies runs of at least one `T` and at most two, as a first and a last `T` that may overlap. */
function copyShortRuns<T>(to: usize, from: usize, run: usize, count: usize, toStep: usize, fromStep: usize): void {
  const last = run - sizeof<T>();
  if (last === 0) {
    for (; count > 0; count--, to += toStep, from += fromStep) store<T>(to, load<T>(from));
    return;
  }
  for (; count > 0; count--, to += toStep, from += fromStep) {
    store<T>(to, load<T>(from));
    store<T>(to + last, load<T>(from + last));
  }
}

// @inline
function copy32Bytes(to: usize, from: usize): void {
  v128.store(to, v128.load(from));
  v128.store(to, v128.load(from, 16), 16);
}

function copyMediumRuns(to: usize, from: usize, run: usize, count: usize, toStep: usize, fromStep: usize): void {
  const last = run - 32;
  for (; count > 0; count--, to += toStep, from += fromStep) {
    copy32Bytes(to, from);
    for (let done: usize = 32; done < last; done += 32) copy32Bytes(to + done, from + done);
    copy32Bytes(to + last, from + last);
  }
}

function copyRuns(to: usize, from: usize, run: usize, count: usize, toStep: usize, fromStep: usize): void {
  if (toStep === run && fromStep === run) memory.copy(to, from, run * count);
  else if (run < 2) copyShortRuns<u8>(to, from, run, count, toStep, fromStep);
  else if (run < 4) copyShortRuns<u16>(to, from, run, count, toStep, fromStep);
  else if (run < 8) copyShortRuns<u32>(to, from, run, count, toStep, fromStep);
  else if (run < 16) copyShortRuns<u64>(to, from, run, count, toStep, fromStep);
  else if (run <= 32) copyShortRuns<v128>(to, from, run, count, toStep, fromStep);
  else if (run < LONG_RUN) copyMediumRuns(to, from, run, count, toStep, fromStep);
  else for (; count > 0; count--, to += toStep, from += fromStep) memory.copy(to, from, run);
}

/** Transposes with SIMD, unless the elements have an odd size or do not fill a tile. */
function tryTranspose(
  target: usize,
  targetStride: usize,
  source: usize,
  sourceStride: usize,
  lines: usize,
  width: usize,
  size: usize,
): bool {
  if (lines < TILE_LINES || width * size < TILE_BYTES) return false;
  if (size === 1) transpose<u8>(target, targetStride, source, sourceStride, lines, width);
  else if (size === 2) transpose<u16>(target, targetStride, source, sourceStride, lines, width);
  else if (size === 4) transpose<u32>(target, targetStride, source, sourceStride, lines, width);
  else if (size === 8) transpose<u64>(target, targetStride, source, sourceStride, lines, width);
  else return false;
  return true;
}

export function copyGrid(
  target: usize,
  source: usize,
  run: usize,
  rows: usize,
  targetRowStride: usize,
  sourceRowStride: usize,
  columns: usize,
  targetColumnStride: usize,
  sourceColumnStride: usize,
): void {
  if (run === 0) return;
  if (sourceColumnStride === run && targetRowStride === run) {
    if (tryTranspose(target, targetColumnStride, source, sourceRowStride, rows, columns, run)) return;
  } else if (sourceRowStride === run && targetColumnStride === run) {
    if (tryTranspose(target, targetRowStride, source, sourceColumnStride, columns, rows, run)) return;
  }
  if (columns < FEW_COLUMNS && rows > columns) {
    for (; columns > 0; columns--, target += targetColumnStride, source += sourceColumnStride) {
      copyRuns(target, source, run, rows, targetRowStride, sourceRowStride);
    }
  } else {
    for (; rows > 0; rows--, target += targetRowStride, source += sourceRowStride) {
      copyRuns(target, source, run, columns, targetColumnStride, sourceColumnStride);
    }
  }
}
