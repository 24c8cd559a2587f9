// The model as nested rectangles, whose areas are bytes.
import { hierarchy, treemap, treemapSquarify } from "d3-hierarchy";
import { formatShape } from "../../tensor/box.ts";
import { formatBytes, plural } from "../output.ts";
import type { ReportTensor } from "../report-data.ts";
import { PARTS, partColour, partOf, tensorColour } from "./colours.ts";
import { addTooltip, button, element, type Rectangle, swatch } from "./dom.ts";
import { Branch, nameTree } from "./name-tree.ts";

const LINE_HEIGHT = 17;
const PADDING = 2;
/** In square pixels. Nothing smaller is drawn, so the work is bounded by the screen and not by the checkpoint. */
const SMALLEST_CELL = 80;
const SMALLEST_OPENED = 1200;

interface Tile {
  /** The branches from the top down to its own. */
  readonly path: readonly Branch[];
  readonly box: Rectangle;
  /** The tensor that gives it its colour. A tile that is opened, to show its children, has none. */
  readonly largest?: ReportTensor;
}

export class SizeMap {
  readonly root: HTMLElement;
  readonly #map = element("div", "map");
  readonly #crumbs = element("nav", "crumbs");
  readonly #legend = element("div", "legend");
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
    this.#zoom([nameTree(tensors)]);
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
    const top = this.#path[this.#path.length - 1];
    const tiles = top.bytes > 0 && area.width > 0 ? [...tilesIn(this.#path, area)] : [];
    const cells = document.createDocumentFragment();
    for (const tile of tiles) this.#paths.set(cells.appendChild(cellOf(tile)), tile.path);
    this.#map.replaceChildren(tiles.length > 0 ? cells : element("p", "empty", "No tensor data to show"));
    this.#legend.replaceChildren(...legendOf(tiles.flatMap(({ largest }) => largest ?? [])));
  }
}

/** The tiles of what is inside the last branch of `path`, each before those that lie on it. */
function* tilesIn(path: readonly Branch[], area: Rectangle): Generator<Tile> {
  const branch = path[path.length - 1];
  if (branch.tensors.length === 1) return yield { path, box: area, largest: branch.tensors[0] };
  const large = visibleChildren(branch, area);
  // Those too small to see share one tile.
  const small = branch.children.slice(large.length).flatMap(({ leaves }) => leaves);
  const parts = [...large, new Branch(small, branch.name)].filter(({ bytes }) => bytes > 0);
  const sizes = parts.map(({ bytes }) => bytes);
  for (const [index, box] of squarify(sizes, area).entries()) {
    const [part, inner] = [parts[index], [...path, parts[index]]];
    if (index < large.length && part.leaves.length > 1 && hasRoom(box) && visibleChildren(part, box).length > 0) {
      yield { path: inner, box };
      const above = hasHeading(box) ? LINE_HEIGHT : PADDING;
      const [width, height] = [box.width - 2 * PADDING, box.height - above - PADDING];
      yield* tilesIn(inner, { x: box.x + PADDING, y: box.y + above, width, height });
    } else yield { path: inner, box, largest: part.tensors.reduce((a, b) => (b.bytes > a.bytes ? b : a)) };
  }
}

/** Fills an area with a rectangle for each size, each as near to a square as it can be. */
function squarify(sizes: readonly number[], { x, y, width, height }: Rectangle): Rectangle[] {
  const root = hierarchy(0, (size) => (size === 0 ? sizes : undefined)).sum((size) => size);
  const { children = [] } = treemap<number>().tile(treemapSquarify.ratio(1)).size([width, height])(root);
  return children.map(({ x0, y0, x1, y1 }) => ({ x: x + x0, y: y + y0, width: x1 - x0, height: y1 - y0 }));
}

function visibleChildren({ children, bytes }: Branch, { width, height }: Rectangle): Branch[] {
  return children.filter((child) => (child.bytes / bytes) * width * height >= SMALLEST_CELL);
}

function hasHeading({ width, height }: Rectangle, lines = 4): boolean {
  return width > 44 && height > lines * LINE_HEIGHT;
}

function hasRoom({ width, height }: Rectangle): boolean {
  return width * height >= SMALLEST_OPENED && Math.min(width, height) > 6 * PADDING;
}

function cellOf({ path, box, largest }: Tile): HTMLElement {
  const { label, bytes, leaves, tensors } = path[path.length - 1];
  const cell = element("div", largest ? "cell" : "cell opened");
  const { x, y, width, height } = box;
  Object.assign(cell.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  if (largest) cell.style.background = tensorColour(largest);
  const isUpright =
    largest !== undefined && width > LINE_HEIGHT - 2 && width < 64 && height > 1.5 * Math.max(width, 40);
  if (isUpright) cell.classList.add("upright");
  else if (!hasHeading(box, largest ? 1 : 4)) return cell;
  const repeats = leaves.length === 1 && tensors.length > 1 ? ` in ${plural(tensors.length, "tensor")}` : "";
  const title = element("b", "", label || plural(tensors.length, "tensor"));
  cell.append(element("p", "", title, element("span", "", formatBytes(bytes) + repeats)));
  return cell;
}

function describe({ name, bytes, leaves, tensors }: Branch, root: Branch): string[] {
  const [{ dtype, shape }] = tensors;
  const content = plural(tensors.length, "tensor") + (leaves.length === 1 ? ` of ${dtype} ${formatShape(shape)}` : "");
  return [name, `${content} · ${formatBytes(bytes)} · ${((100 * bytes) / root.bytes).toPrecision(3)}%`];
}

function legendOf(tensors: readonly ReportTensor[]): HTMLElement[] {
  const parts = new Set(tensors.map(partOf));
  const keys = PARTS.filter((part) => parts.has(part)).map((part) =>
    element("span", "", swatch(partColour(part)), part.label),
  );
  const hasOptimizer = tensors.some(({ group }) => group === "optimizer");
  return hasOptimizer ? [...keys, element("span", "", "paler: optimizer state")] : keys;
}
