import type { Rectangle } from "./dom.ts";

/**
 * Fills `area` with a rectangle for each weight, each as near to a square as it can be (Bruls, Huizing and van Wijk).
 * The weights are positive, and nearly in falling order.
 */
export function squarify(weights: readonly number[], area: Rectangle): Rectangle[] {
  const scale = (area.width * area.height) / weights.reduce((sum, weight) => sum + weight, 0);
  const areas = weights.map((weight) => weight * scale);
  const placed: Rectangle[] = [];
  let { x, y, width, height } = area;
  while (placed.length < areas.length) {
    const side = Math.min(width, height);
    const row = nextRow(areas, placed.length, side);
    const thickness = row.reduce((sum, each) => sum + each, 0) / side;
    const isColumn = width >= height;
    let along = 0;
    for (const each of row) {
      const length = each / thickness;
      placed.push(
        isColumn
          ? { x, y: y + along, width: thickness, height: length }
          : { x: x + along, y, width: length, height: thickness },
      );
      along += length;
    }
    if (isColumn) [x, width] = [x + thickness, width - thickness];
    else [y, height] = [y + thickness, height - thickness];
  }
  return placed;
}

/** A row grows for as long as that makes its worst rectangle more square. */
function nextRow(areas: readonly number[], start: number, side: number): number[] {
  let [end, sum, worst] = [start, 0, Number.POSITIVE_INFINITY];
  for (; end < areas.length; end++) {
    sum += areas[end];
    const square = (sum / side) ** 2;
    const ratio = Math.max(areas[start] / square, square / areas[end]);
    if (ratio > worst) break;
    worst = ratio;
  }
  return areas.slice(start, end);
}
