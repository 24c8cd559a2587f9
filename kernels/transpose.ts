// Transposition in tiles of eight source lines by 16 bytes.

export const TILE_LINES: usize = 8;
export const TILE_BYTES: usize = 16;
/** How much of a target line is written before going on to the next: whole cache lines, from few source lines. */
const BAND_BYTES: usize = 128;

// @inline
function zipLow<T>(a: v128, b: v128): v128 {
  if (sizeof<T>() === 1) return i8x16.shuffle(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  if (sizeof<T>() === 2) return i16x8.shuffle(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  if (sizeof<T>() === 4) return i32x4.shuffle(a, b, 0, 4, 1, 5);
  return i64x2.shuffle(a, b, 0, 2);
}

// @inline
function zipHigh<T>(a: v128, b: v128): v128 {
  if (sizeof<T>() === 1) return i8x16.shuffle(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  if (sizeof<T>() === 2) return i16x8.shuffle(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
  if (sizeof<T>() === 4) return i32x4.shuffle(a, b, 2, 6, 3, 7);
  return i64x2.shuffle(a, b, 1, 3);
}

/** Stores the nth 16 bytes of a transposed tile, whose lines hold eight elements each. */
// @inline
function storePart<T>(target: usize, stride: usize, nth: usize, part: v128): void {
  if (sizeof<T>() === 1) {
    v128.store64_lane(target + 2 * nth * stride, part, 0);
    v128.store64_lane(target + (2 * nth + 1) * stride, part, 1);
  } else {
    const partsPerLine = sizeof<T>() / 2;
    v128.store(target + (nth / partsPerLine) * stride + (nth % partsPerLine) * 16, part);
  }
}

/** The last two rounds of interleaving, for half a tile. */
// @inline
function finishHalf<T>(target: usize, stride: usize, first: usize, a: v128, b: v128, c: v128, d: v128): void {
  const lowEven = zipLow<T>(a, c);
  const lowOdd = zipLow<T>(b, d);
  storePart<T>(target, stride, first, zipLow<T>(lowEven, lowOdd));
  storePart<T>(target, stride, first + 1, zipHigh<T>(lowEven, lowOdd));
  const highEven = zipHigh<T>(a, c);
  const highOdd = zipHigh<T>(b, d);
  storePart<T>(target, stride, first + 2, zipLow<T>(highEven, highOdd));
  storePart<T>(target, stride, first + 3, zipHigh<T>(highEven, highOdd));
}

/** Three rounds of interleaving transpose eight lines, whatever the size of an element. */
// @inline
function transposeTile<T>(target: usize, targetStride: usize, source: usize, sourceStride: usize): void {
  const a = v128.load(source);
  const b = v128.load(source + sourceStride);
  const c = v128.load(source + 2 * sourceStride);
  const d = v128.load(source + 3 * sourceStride);
  const e = v128.load(source + 4 * sourceStride);
  const f = v128.load(source + 5 * sourceStride);
  const g = v128.load(source + 6 * sourceStride);
  const h = v128.load(source + 7 * sourceStride);
  finishHalf<T>(target, targetStride, 0, zipLow<T>(a, e), zipLow<T>(b, f), zipLow<T>(c, g), zipLow<T>(d, h));
  finishHalf<T>(target, targetStride, 4, zipHigh<T>(a, e), zipHigh<T>(b, f), zipHigh<T>(c, g), zipHigh<T>(d, h));
}

/** Transposes `lines` source lines of `width` packed elements, at least a tile of them. Tiles at an edge overlap. */
export function transpose<T>(
  target: usize,
  targetStride: usize,
  source: usize,
  sourceStride: usize,
  lines: usize,
  width: usize,
): void {
  const tileWidth = TILE_BYTES / sizeof<T>();
  const bandLines = BAND_BYTES / sizeof<T>();
  for (let band: usize = 0; band < lines; band += bandLines) {
    const bandEnd = min(band + bandLines, lines);
    for (let across: usize = 0; across < width; across += tileWidth) {
      const element = min(across, width - tileWidth);
      const to = target + element * targetStride;
      const from = source + element * sizeof<T>();
      let down = band;
      do {
        const line = min(down, lines - TILE_LINES);
        transposeTile<T>(to + line * sizeof<T>(), targetStride, from + line * sourceStride, sourceStride);
        down += TILE_LINES;
      } while (down < bandEnd);
    }
  }
}
