// The chosen tensor: its cut, and each piece with its rank and file.
import { formatBox, formatShape, type Shape, volume } from "../../tensor/box.ts";
import { formatBytes, plural } from "../output.ts";
import type { ReportData, ReportTensor } from "../report-data.ts";
import { cutAxesOf, drawCut, extentOf, holderOf, type Plane, piecesOf, planeOf, type ShownPiece } from "./cut.ts";
import { addTooltip, element, nameCell, swatch } from "./dom.ts";
import { LongList } from "./long-list.ts";

const [WIDTH, HEIGHT, VECTOR_HEIGHT] = [360, 200, 48];

export class Detail {
  readonly root: HTMLElement;
  readonly #data: ReportData;
  readonly #summary = element("div", "summary");
  readonly #pieces = new LongList("pieces", pieceRow);

  constructor(data: ReportData) {
    this.#data = data;
    this.root = element("aside", "card detail", this.#summary, this.#pieces.root);
  }

  show(tensor: ReportTensor | undefined): void {
    const pieces = tensor ? piecesOf(tensor, this.#data) : [];
    this.#summary.replaceChildren(...(tensor ? summaryOf(tensor, pieces) : [element("p", "empty", "No tensor")]));
    this.#pieces.show(pieces);
  }
}

function pieceRow(piece: ShownPiece): HTMLElement {
  const { colour, file } = piece;
  const rank = element("span", "", file.rank === undefined ? "" : holderOf(piece));
  return element("div", "row", swatch(colour), element("code", "", formatBox(piece)), rank, nameCell(file.name));
}

function summaryOf({ name, dtype, shape, bytes, sha256 }: ReportTensor, pieces: readonly ShownPiece[]): HTMLElement[] {
  const cutAxes = cutAxesOf(shape, pieces);
  const files = new Set(pieces.map(({ file }) => file)).size;
  const cut =
    cutAxes.length === 0 ? "Not cut" : `Cut along ${cutAxes.length > 1 ? "axes" : "axis"} ${cutAxes.join(", ")}`;
  return [
    element("h2", "", name || "(unnamed)"),
    element("p", "", `${dtype} ${formatShape(shape)} · ${formatBytes(bytes)}`),
    ...(sha256 ? [element("p", "", `SHA-256 ${sha256}`)] : []),
    ...(volume(shape) > 0 ? pictureOf(shape, pieces, cutAxes) : []),
    element("p", "", `${cut} · ${plural(pieces.length, "piece")} in ${plural(files, "file")}`),
  ];
}

/** A picture has two axes. Each other axis that is cut gets a slider, which picks the slice to show. */
function pictureOf(shape: Shape, all: readonly ShownPiece[], cutAxes: readonly number[]): HTMLElement[] {
  const plane = planeOf(shape, cutAxes);
  const canvas = element("canvas");
  const sliced = new Map(cutAxes.slice(2).map((axis) => [axis, 0]));
  let pieces = all;
  const draw = (): void => {
    pieces = all.filter(({ offset, size }) =>
      [...sliced].every(([axis, index]) => offset[axis] <= index && index < offset[axis] + size[axis]),
    );
    drawCut(canvas, [WIDTH, plane.rows === undefined ? VECTOR_HEIGHT : HEIGHT], { shape, pieces, plane });
  };
  draw();
  addTooltip(canvas, ({ offsetX, offsetY }) =>
    describeAt([offsetX / canvas.clientWidth, offsetY / canvas.clientHeight], pieces, shape, plane),
  );
  const caption = (className: string, axis?: number): HTMLElement =>
    element("span", className, axis === undefined ? "" : `axis ${axis}: ${shape[axis]}`);
  const sliders = [...sliced.keys()].map((axis) =>
    slider(axis, shape[axis], (index) => {
      sliced.set(axis, index);
      draw();
    }),
  );
  return [element("figure", "", caption("columns", plane.columns), caption("rows", plane.rows), canvas), ...sliders];
}

function slider(axis: number, length: number, onChange: (index: number) => void): HTMLElement {
  const input = Object.assign(element("input"), { type: "range", max: String(length - 1), value: "0" });
  const index = element("output", "", "0");
  input.oninput = () => {
    index.value = input.value;
    onChange(input.valueAsNumber);
  };
  return element("label", "", `at axis ${axis}`, input, index);
}

function describeAt([x, y]: number[], pieces: readonly ShownPiece[], shape: Shape, plane: Plane): string[] | undefined {
  const piece = pieces.find((each) => {
    const extent = extentOf(each, shape, plane);
    return x >= extent.x && x < extent.x + extent.width && y >= extent.y && y < extent.y + extent.height;
  });
  return piece && [formatBox(piece), [...new Set([holderOf(piece), piece.file.name])].join(" · ")];
}
