import { formatShape } from "../../tensor/box.ts";
import { formatBytes } from "../output.ts";
import type { ReportData, ReportTensor } from "../report-data.ts";
import { cutAxesOf, drawCut, piecesOf, planeOf } from "./cut.ts";
import { button, element, nameCell } from "./dom.ts";
import { LongList } from "./long-list.ts";

type Order = (a: ReportTensor, b: ReportTensor) => number;

const THUMBNAIL = [56, 16] as const;
const STEPS: Record<string, number> = { ArrowUp: -1, ArrowDown: 1 };
const { compare } = new Intl.Collator("en", { numeric: true });

export class TensorTable {
  readonly root: HTMLElement;
  readonly #data: ReportData;
  readonly #onSelect: (tensor: ReportTensor | undefined) => void;
  readonly #list = new LongList<ReportTensor>("tensors", (tensor) => this.#row(tensor));
  readonly #headings: HTMLButtonElement[];
  /** By shape and cut. Drawing thousands of pieces again at each scroll would be slow. */
  readonly #thumbnails = new Map<string, HTMLCanvasElement>();
  #tensors: readonly ReportTensor[] = [];
  #order: Order | undefined;
  #selected: ReportTensor | undefined;

  constructor(data: ReportData, onSelect: (tensor: ReportTensor | undefined) => void) {
    this.#data = data;
    this.#onSelect = onSelect;
    const orders: Record<string, Order> = {
      Name: (a, b) => compare(a.name, b.name),
      Type: (a, b) => compare(a.dtype, b.dtype),
      Shape: (a, b) => b.shape.length - a.shape.length || b.bytes - a.bytes,
      Size: (a, b) => b.bytes - a.bytes,
      Pieces: (a, b) => this.#countPieces(b) - this.#countPieces(a),
    };
    this.#headings = Object.entries(orders).map(([label, order], column) =>
      button("", () => this.#sortBy(column, order), label),
    );
    const heading = element("div", "row heading", ...this.#headings, element("span", "", "Cut"));
    this.root = element("section", "card table", heading, this.#list.root);
    this.#list.root.tabIndex = 0;
    this.#list.root.onkeydown = (event) => {
      const { items } = this.#list;
      const next = items[items.indexOf(this.#selected as ReportTensor) + STEPS[event.key]];
      if (!next) return;
      event.preventDefault();
      this.select(next);
    };
  }

  show(tensors: readonly ReportTensor[]): void {
    this.#tensors = tensors;
    this.#list.show(this.#order ? tensors.toSorted(this.#order) : tensors);
    this.select(this.#list.items[0]);
  }

  select(tensor: ReportTensor | undefined): void {
    this.#selected = tensor;
    if (tensor) this.#list.reveal(tensor);
    this.#onSelect(tensor);
  }

  /** A second click goes back to the stored order. */
  #sortBy(column: number, order: Order): void {
    this.#order = this.#order === order ? undefined : order;
    for (const [index, heading] of this.#headings.entries())
      heading.ariaPressed = String(index === column && this.#order !== undefined);
    this.show(this.#tensors);
  }

  #countPieces({ cut, shape }: ReportTensor): number {
    return this.#data.cuts[cut].length / (1 + 2 * shape.length);
  }

  #row(tensor: ReportTensor): HTMLElement {
    const { name, dtype, shape, bytes } = tensor;
    const texts = [dtype, formatShape(shape), formatBytes(bytes), String(this.#countPieces(tensor))];
    const cells = texts.map((text) => element("span", "", text));
    const row = element("div", "row", nameCell(name), ...cells, this.#thumbnail(tensor));
    row.classList.toggle("selected", tensor === this.#selected);
    row.onclick = () => this.select(tensor);
    return row;
  }

  #thumbnail(tensor: ReportTensor): HTMLCanvasElement {
    const { shape, cut } = tensor;
    let drawn = this.#thumbnails.get(`${shape};${cut}`);
    if (!drawn) {
      drawn = element("canvas");
      const pieces = piecesOf(tensor, this.#data);
      drawCut(drawn, THUMBNAIL, { shape, pieces, plane: planeOf(shape, cutAxesOf(shape, pieces)) });
      this.#thumbnails.set(`${shape};${cut}`, drawn);
    }
    const copy = drawn.cloneNode() as HTMLCanvasElement;
    copy.getContext("2d")?.drawImage(drawn, 0, 0);
    return copy;
  }
}
