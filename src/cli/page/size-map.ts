// The model as nested rectangles, whose areas are bytes.
import { formatShape } from "../../tensor/box.ts";
import { formatBytes, plural } from "../output.ts";
import type { ReportTensor } from "../report-data.ts";
import { PARTS, partColour, partOf, tensorColour } from "./colours.ts";
import { addTooltip, button, element, type Rectangle, swatch } from "./dom.ts";
import { Branch } from "./name-tree.ts";
import { squarify } from "./squarify.ts";

const HEADING_HEIGHT = 17;
const PADDING = 2;
/** In square pixels. Nothing smaller is drawn, so the work is bounded by the screen and not by the checkpoint. */
const SMALLEST_CELL = 80;
const SMALLEST_OPENED = 1200;

export class SizeMap {
  readonly root: HTMLElement;
  readonly #map = element("div", "map");
  readonly #crumbs = element("nav", "crumbs");
  readonly #legend = element("div", "legend");
  /** For each cell, the branches from the top down to its own. */
  readonly #paths = new WeakMap<EventTarget, readonly Branch[]>();
  readonly #onZoom: (tensors: readonly ReportTensor[]) => void;
  #path: readonly Branch[] = [new Branch([])];

  constructor(onZoom: (tensors: readonly ReportTensor[]) => void, onPick: (tensor: ReportTensor) => void) {
    this.#onZoom = onZoom;
    this.root = element("section", "card", element("div", "bar", this.#crumbs, this.#legend), this.#map);
    const pathAt = ({ target }: MouseEvent): readonly Branch[] | undefined => this.#paths.get(target as EventTarget);
    this.#map.onclick = (event) => {
      const path = pathAt(event) ?? [];
      const tensors = path.at(-1)?.tensors;
      if (tensors?.length === 1) onPick(tensors[0]);
      else if (tensors) this.#zoom(path);
    };
    addTooltip(this.#map, (event) => {
      const path = pathAt(event);
      return path && describe(path[path.length - 1], path[0]);
    });
    new ResizeObserver(() => this.#draw()).observe(this.#map);
  }

  show(tensors: readonly ReportTensor[]): void {
    this.#zoom([new Branch(tensors)]);
  }

  #zoom(path: readonly Branch[]): void {
    this.#path = path;
    this.#crumbs.replaceChildren(
      ...path.map(({ label }, depth) =>
        button("", () => this.#zoom(path.slice(0, depth + 1)), label || (depth === 0 ? "all" : "smaller ones")),
      ),
    );
    this.#draw();
    this.#onZoom(path[path.length - 1].tensors);
  }

  #draw(): void {
    const area = { x: 0, y: 0, width: this.#map.clientWidth, height: this.#map.clientHeight };
    const cells = element("div");
    const shown = new Set<ReportTensor>();
    const top = this.#path[this.#path.length - 1];
    const place = (path: readonly Branch[], box: Rectangle, isRest = false): void => {
      const { label, bytes, tensors } = path[path.length - 1];
      const cell = cellAt(box);
      this.#paths.set(cell, path);
      cells.append(cell);
      const isOpened = !isRest && tensors.length > 1 && hasRoom(box);
      const hasHeading = box.width > 44 && box.height > (isOpened ? 3 : 1) * HEADING_HEIGHT;
      if (hasHeading)
        cell.append(
          element("b", "", label || plural(tensors.length, "tensor")),
          element("span", "", formatBytes(bytes)),
        );
      if (!isOpened) {
        const largest = tensors.reduce((a, b) => (b.bytes > a.bytes ? b : a));
        cell.style.background = tensorColour(largest);
        shown.add(largest);
        return;
      }
      cell.classList.add("opened");
      const above = hasHeading ? HEADING_HEIGHT : PADDING;
      const [width, height] = [box.width - 2 * PADDING, box.height - above - PADDING];
      fill(path, { x: box.x + PADDING, y: box.y + above, width, height });
    };
    const fill = (path: readonly Branch[], box: Rectangle): void => {
      const { children, bytes, name } = path[path.length - 1];
      const least = (bytes * SMALLEST_CELL) / (box.width * box.height);
      const large = children.filter((child) => child.bytes >= least);
      // Those too small to see share one cell.
      const small = children.slice(large.length).flatMap(({ tensors }) => tensors);
      const parts = [...large, new Branch(small, name)].filter((part) => part.bytes > 0);
      const boxes = squarify(
        parts.map((part) => part.bytes),
        box,
      );
      for (const [index, part] of parts.entries()) place([...path, part], boxes[index], index >= large.length);
    };
    if (top.bytes === 0 || area.width === 0) cells.append(element("p", "empty", "No tensor data to show"));
    else if (top.tensors.length === 1) place(this.#path, area);
    else fill(this.#path, area);
    this.#map.replaceChildren(cells);
    this.#legend.replaceChildren(...legendOf([...shown]));
  }
}

function hasRoom({ width, height }: Rectangle): boolean {
  return width * height >= SMALLEST_OPENED && Math.min(width, height) > 6 * PADDING;
}

function cellAt({ x, y, width, height }: Rectangle): HTMLElement {
  const cell = element("div", "cell");
  Object.assign(cell.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  return cell;
}

function describe({ name, bytes, tensors }: Branch, whole: Branch): string[] {
  const [{ dtype, shape }] = tensors;
  const content = tensors.length > 1 ? plural(tensors.length, "tensor") : `${dtype} ${formatShape(shape)}`;
  return [name, `${content} · ${formatBytes(bytes)} · ${((100 * bytes) / whole.bytes).toPrecision(3)}%`];
}

function legendOf(tensors: readonly ReportTensor[]): HTMLElement[] {
  const parts = new Set(tensors.map(partOf));
  const keys = PARTS.filter((part) => parts.has(part)).map((part) =>
    element("span", "", swatch(partColour(part)), part.label),
  );
  const hasOptimizer = tensors.some(({ group }) => group === "optimizer");
  return hasOptimizer ? [...keys, element("span", "", "paler: optimizer state")] : keys;
}
