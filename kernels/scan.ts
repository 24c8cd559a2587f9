// The search for NaN and infinity. src/engine/kernels/arithmetic.ts is the reference.

/** Adding 1 to an exponent that is all ones carries into the bit above it. */
// @inline
function carried(words: v128, masks: v128, ones: v128): v128 {
  return i32x4.add(v128.and(words, masks), ones);
}

export function hasFullExponent(at: usize, words: usize, mask: i32): bool {
  const end = at + 4 * words;
  const masks = i32x4.splat(mask);
  const ones = i32x4.splat(mask & ~(mask << 1));
  let carries = i32x4.splat(0);
  for (; at + 64 <= end; at += 64) {
    const low = v128.or(carried(v128.load(at), masks, ones), carried(v128.load(at, 16), masks, ones));
    const high = v128.or(carried(v128.load(at, 32), masks, ones), carried(v128.load(at, 48), masks, ones));
    carries = v128.or(carries, v128.or(low, high));
  }
  for (; at < end; at += 4) carries = v128.or(carries, carried(v128.load32_splat(at), masks, ones));
  return v128.any_true(v128.andnot(carries, masks));
}
