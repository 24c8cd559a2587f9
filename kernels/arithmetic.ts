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

export function blend(target: usize, source: usize, count: usize, keep: f32, add: f32, divisor: f32): void {
  const end = target + 4 * count;
  const keeps = f32x4.splat(keep);
  const adds = f32x4.splat(add);
  for (; target + 16 <= end; target += 16, source += 16) {
    let sum = f32x4.add(f32x4.mul(v128.load(target), keeps), f32x4.mul(v128.load(source), adds));
    if (divisor !== 1) sum = f32x4.div(sum, f32x4.splat(divisor));
    v128.store(target, sum);
  }
  for (; target < end; target += 4, source += 4) {
    store<f32>(target, (load<f32>(target) * keep + load<f32>(source) * add) / divisor);
  }
}

/** Sums in float64, where the square of no float32 overflows or vanishes. Unlike the reference, it keeps four sums. */
export function squaredDistance(at: usize, other: usize, count: usize, factor: f32): f64 {
  const end = at + 4 * count;
  const factors = f32x4.splat(factor);
  let lows = f64x2.splat(0);
  let highs = lows;
  for (; at + 16 <= end; at += 16, other += 16) {
    const gaps = f32x4.sub(v128.load(at), f32x4.mul(v128.load(other), factors));
    const low = f64x2.promote_low_f32x4(gaps);
    const high = f64x2.promote_low_f32x4(i64x2.shuffle(gaps, gaps, 1, 1));
    lows = f64x2.add(lows, f64x2.mul(low, low));
    highs = f64x2.add(highs, f64x2.mul(high, high));
  }
  const sums = f64x2.add(lows, highs);
  let sum = f64x2.extract_lane(sums, 0) + f64x2.extract_lane(sums, 1);
  for (; at < end; at += 4, other += 4) {
    const gap: f64 = load<f32>(at) - load<f32>(other) * factor;
    sum += gap * gap;
  }
  return sum;
}
