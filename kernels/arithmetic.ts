// Arithmetic on packed float32 matrices, in place. src/engine/kernels/arithmetic.ts is the reference: each element
// sees the same operations in the same order, so a result does not depend on how its matrix was tiled.

// @inline
function addEight(at: usize, low: v128, high: v128, scale: f32): void {
  const factor = f32x4.splat(scale);
  v128.store(at, f32x4.add(v128.load(at), f32x4.mul(low, factor)));
  v128.store(at, f32x4.add(v128.load(at, 16), f32x4.mul(high, factor)), 16);
}

/** Four rows by eight columns: as many sums as fit in registers. `width` and `depth` are row lengths in bytes. */
// @inline
function addBlock(target: usize, left: usize, right: usize, width: usize, depth: usize, scale: f32): void {
  let low0 = f32x4.splat(0);
  let low1 = low0;
  let low2 = low0;
  let low3 = low0;
  let high0 = low0;
  let high1 = low0;
  let high2 = low0;
  let high3 = low0;
  const end = left + depth;
  do {
    const low = v128.load(right);
    const high = v128.load(right, 16);
    let factor = v128.load32_splat(left);
    low0 = f32x4.add(low0, f32x4.mul(factor, low));
    high0 = f32x4.add(high0, f32x4.mul(factor, high));
    factor = v128.load32_splat(left + depth);
    low1 = f32x4.add(low1, f32x4.mul(factor, low));
    high1 = f32x4.add(high1, f32x4.mul(factor, high));
    factor = v128.load32_splat(left + 2 * depth);
    low2 = f32x4.add(low2, f32x4.mul(factor, low));
    high2 = f32x4.add(high2, f32x4.mul(factor, high));
    factor = v128.load32_splat(left + 3 * depth);
    low3 = f32x4.add(low3, f32x4.mul(factor, low));
    high3 = f32x4.add(high3, f32x4.mul(factor, high));
    left += 4;
    right += width;
  } while (left < end);
  addEight(target, low0, high0, scale);
  addEight(target + width, low1, high1, scale);
  addEight(target + 2 * width, low2, high2, scale);
  addEight(target + 3 * width, low3, high3, scale);
}

/** One row, from byte `column` on. */
function addRow(target: usize, left: usize, right: usize, column: usize, width: usize, depth: usize, scale: f32): void {
  for (; column + 32 <= width; column += 32) {
    let low = f32x4.splat(0);
    let high = low;
    for (let step: usize = 0, at = right + column; step < depth; step += 4, at += width) {
      const factor = v128.load32_splat(left + step);
      low = f32x4.add(low, f32x4.mul(factor, v128.load(at)));
      high = f32x4.add(high, f32x4.mul(factor, v128.load(at, 16)));
    }
    addEight(target + column, low, high, scale);
  }
  for (; column < width; column += 4) {
    let sum: f32 = 0;
    for (let step: usize = 0, at = right + column; step < depth; step += 4, at += width) {
      sum += load<f32>(left + step) * load<f32>(at);
    }
    store<f32>(target + column, load<f32>(target + column) + sum * scale);
  }
}

export function addProduct(
  target: usize,
  left: usize,
  right: usize,
  rows: usize,
  columns: usize,
  rank: usize,
  scale: f32,
): void {
  const width = columns * 4;
  const depth = rank * 4;
  const blocked = width - (width % 32);
  const blockedRows = rows - (rows % 4);
  for (let row: usize = 0; row < blockedRows; row += 4) {
    for (let column: usize = 0; column < blocked; column += 32) {
      addBlock(target + row * width + column, left + row * depth, right + column, width, depth, scale);
    }
  }
  for (let row: usize = 0; row < rows; row++) {
    addRow(target + row * width, left + row * depth, right, row < blockedRows ? blocked : 0, width, depth, scale);
  }
}

export function scaleBlocks(
  target: usize,
  scales: usize,
  rows: usize,
  columns: usize,
  blockRows: usize,
  blockColumns: usize,
  firstRow: usize,
  firstColumn: usize,
): void {
  const scalesInRow = (firstColumn + columns - 1) / blockColumns + 1;
  for (let row: usize = 0; row < rows; row++) {
    let scaleAt = scales + 4 * scalesInRow * ((firstRow + row) / blockRows);
    let length = blockColumns - firstColumn;
    for (let rest = columns; rest > 0; rest -= length, length = blockColumns, scaleAt += 4) {
      length = min(length, rest);
      const end = target + 4 * length;
      const factor = v128.load32_splat(scaleAt);
      for (; target + 16 <= end; target += 16) v128.store(target, f32x4.mul(v128.load(target), factor));
      for (; target < end; target += 4) store<f32>(target, load<f32>(target) * load<f32>(scaleAt));
    }
  }
}

// @inline
function weighted(a: usize, b: usize, aFactors: v128, bFactors: v128): v128 {
  return f32x4.add(f32x4.mul(v128.load(a), aFactors), f32x4.mul(v128.load(b), bFactors));
}

export function blend(target: usize, source: usize, count: usize, keep: f32, add: f32, divisor: f32): void {
  const end = target + 4 * count;
  const keeps = f32x4.splat(keep);
  const adds = f32x4.splat(add);
  const divisors = f32x4.splat(divisor);
  for (; target + 64 <= end; target += 64, source += 64) {
    let first = weighted(target, source, keeps, adds);
    let second = weighted(target + 16, source + 16, keeps, adds);
    let third = weighted(target + 32, source + 32, keeps, adds);
    let fourth = weighted(target + 48, source + 48, keeps, adds);
    if (divisor !== 1) {
      first = f32x4.div(first, divisors);
      second = f32x4.div(second, divisors);
      third = f32x4.div(third, divisors);
      fourth = f32x4.div(fourth, divisors);
    }
    v128.store(target, first);
    v128.store(target, second, 16);
    v128.store(target, third, 32);
    v128.store(target, fourth, 48);
  }
  for (; target < end; target += 4, source += 4) {
    store<f32>(target, (load<f32>(target) * keep + load<f32>(source) * add) / divisor);
  }
}

/** The squares of eight elements, as four sums. */
// @inline
function squaresOfEight(a: usize, b: usize, aFactors: v128, bFactors: v128): v128 {
  const low = weighted(a, b, aFactors, bFactors);
  const high = weighted(a + 16, b + 16, aFactors, bFactors);
  return f32x4.add(f32x4.mul(low, low), f32x4.mul(high, high));
}

/** Unlike the reference, this adds eight squares in float32 before it widens them, for speed. */
export function sumOfSquares(a: usize, b: usize, count: usize, aFactor: f32, bFactor: f32): f64 {
  const end = a + 4 * count;
  const aFactors = f32x4.splat(aFactor);
  const bFactors = f32x4.splat(bFactor);
  let sums = f64x2.splat(0);
  for (; a + 128 <= end; a += 128, b += 128) {
    const some = f32x4.add(
      f32x4.add(squaresOfEight(a, b, aFactors, bFactors), squaresOfEight(a + 32, b + 32, aFactors, bFactors)),
      f32x4.add(squaresOfEight(a + 64, b + 64, aFactors, bFactors), squaresOfEight(a + 96, b + 96, aFactors, bFactors)),
    );
    const high = f64x2.promote_low_f32x4(i64x2.shuffle(some, some, 1, 1));
    sums = f64x2.add(sums, f64x2.add(f64x2.promote_low_f32x4(some), high));
  }
  let sum = f64x2.extract_lane(sums, 0) + f64x2.extract_lane(sums, 1);
  for (; a < end; a += 4, b += 4) {
    const value: f64 = load<f32>(a) * aFactor + load<f32>(b) * bFactor;
    sum += value * value;
  }
  return sum;
}
