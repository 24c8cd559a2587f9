// How a tensor is cut, as a picture of two of its axes.
import { groupBy } from "../../collections.ts";
import type { Box, Shape } from "../../tensor/box.ts";
import type { ReportData, ReportFile, ReportTensor } from "../report-data.ts";
import { fileColour } from "./colours.ts";
import type { Rectangle } from "./dom.ts";

const INK = "#1b1f27";
/** In pixels. */
const THINNEST = 2;

export interface ShownPiece extends Box {
  readonly file: ReportFile;
  readonly colour: string;
}

/** The axes that a picture shows. A vector has no rows, and a scalar no columns either. */
export interface Plane {
  readonly rows?: number;
  readonly columns?: number;
}

export function piecesOf({ shape: { length: axes }, cut }: ReportTensor, { cuts, files }: ReportData): ShownPiece[] {
  const [numbers, pieces] = [cuts[cut], [] as ShownPiece[]];
  for (let at = 0; at < numbers.length; at += 1 + 2 * axes) {
    const file = files[numbers[at]];
    const [offset, size] = [at + 1, at + 1 + axes].map((start) => numbers.slice(start, start + axes));
    pieces.push({ file, colour: fileColour(file, numbers[at]), offset, size });
  }
  return pieces;
}

export function cutAxesOf(shape: Shape, pieces: readonly Box[]): number[] {
  return [...shape.keys()].filter((axis) => pieces.some(({ size }) => size[axis] < shape[axis]));
}

/** Axes that are cut come first, then the longest. */
export function planeOf(shape: Shape, cutAxes: readonly number[]): Plane {
  const longest = [...shape.keys()].sort((a, b) => shape[b] - shape[a]);
  const chosen = [...new Set([...cutAxes, ...longest])].slice(0, 2).sort((a, b) => a - b);
  return { rows: chosen.at(-2), columns: chosen.at(-1) };
}

export function holderOf({ file: { name, rank } }: ShownPiece): string {
  return rank === undefined ? name : `rank ${rank}`;
}

/** Where a box lies in the picture, as shares of its width and height. */
export function extentOf({ offset, size }: Box, shape: Shape, { rows, columns }: Plane): Rectangle {
  const [[y, height], [x, width]] = [rows, columns].map((axis) =>
    axis === undefined ? [0, 1] : [offset[axis] / shape[axis], size[axis] / shape[axis]],
  );
  return { x, y, width, height };
}

export function drawCut(
  canvas: HTMLCanvasElement,
  [width, height]: readonly [number, number],
  { shape, pieces, plane }: { shape: Shape; pieces: readonly ShownPiece[]; plane: Plane },
): void {
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: "12px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  for (const [piece, ...replicas] of groupBy(pieces, ({ offset, size }) => `${offset};${size}`).values()) {
    const extent = extentOf(piece, shape, plane);
    const [x, w] = spanOf(extent.x * width, extent.width * width);
    const [y, h] = spanOf(extent.y * height, extent.height * height);
    context.fillStyle = piece.colour;
    context.fillRect(x, y, w, h);
    const label = holderOf(piece) + (replicas.length > 0 ? ` and ${replicas.length} more` : "");
    if (h < 18 || w < 40 || context.measureText(label).width > w - 6) continue;
    context.fillStyle = INK;
    context.fillText(label, x + w / 2, y + h / 2);
  }
}

/** Pieces with room for it are set apart by a gap. The thinnest are widened, since they would blend to grey. */
function spanOf(start: number, length: number): [number, number] {
  if (length < THINNEST) return [start - (start % THINNEST), THINNEST];
  return [start, length > 6 ? length - 1 : length];
}
