import { element } from "./dom.ts";

/** As in page.css. */
const ROW_HEIGHT = 30;
const SPARE_ROWS = 8;

/** A scrolling list that makes only the rows in view. */
export class LongList<T> {
  readonly root: HTMLElement;
  readonly #rows = element("div");
  readonly #makeRow: (item: T) => HTMLElement;
  #items: readonly T[] = [];

  constructor(className: string, makeRow: (item: T) => HTMLElement) {
    this.#makeRow = makeRow;
    this.root = element("div", `list ${className}`, this.#rows);
    this.root.onscroll = () => this.redraw();
    new ResizeObserver(() => this.redraw()).observe(this.root);
  }

  get items(): readonly T[] {
    return this.#items;
  }

  show(items: readonly T[]): void {
    this.#items = items;
    this.root.scrollTop = 0;
    this.redraw();
  }

  reveal(item: T): void {
    const top = this.#items.indexOf(item) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.root;
    if (top >= 0) this.root.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
    this.redraw();
  }

  redraw(): void {
    this.#rows.style.height = `${this.#items.length * ROW_HEIGHT}px`;
    const first = Math.max(0, Math.floor(this.root.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const count = Math.ceil(this.root.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    this.#rows.style.paddingTop = `${first * ROW_HEIGHT}px`;
    this.#rows.replaceChildren(...this.#items.slice(first, first + count).map(this.#makeRow));
  }
}
