// Plans the reads that show the two ends of many items, which is where an archive says what it holds.
import { SHORT_TAIL } from "../../encodings/zip/read.ts";
import type { PackedSource } from "../../tensor/source.ts";

/** Enough for the headers and the pickle that come before a chunk's data. */
export const HEAD_BYTES = 1024;
export const WINDOW_BYTES = 2 ** 18;
/** Neighbouring items up to this size are read together, whole. Of larger ones only the two ends are read. */
const SMALL_ITEM_BYTES = 2 ** 14;

/** Where in its window an item starts and ends. What lies between may be left out. */
export interface ItemEnds {
  readonly item: PackedSource;
  readonly headAt: number;
  readonly endAt: number;
}

/** Ranges of one file that fit in a buffer side by side, each from `at`. */
export interface Window {
  readonly spans: { readonly position: number; length: number; readonly at: number }[];
  readonly items: ItemEnds[];
}

/** For the items of one file. The end of one item and the start of the next are a single read. */
export function windowsOver(items: PackedSource[]): Window[] {
  const windows: Window[] = [];
  let filled = WINDOW_BYTES;
  for (const item of items.sort((a, b) => a.position - b.position)) {
    const isSmall = item.length <= SMALL_ITEM_BYTES;
    if (filled + (isSmall ? item.length : HEAD_BYTES + SHORT_TAIL) > WINDOW_BYTES) {
      windows.push({ spans: [], items: [] });
      filled = 0;
    }
    const window = windows[windows.length - 1];
    /** Gives the range's place in the window. */
    const add = (position: number, length: number, maxGap: number): number => {
      let span = window.spans.at(-1);
      const skip = span ? position - span.position : -1;
      if (!span || skip < 0 || skip > span.length + maxGap || span.at + skip + length > WINDOW_BYTES) {
        span = { position, length, at: filled };
        window.spans.push(span);
      }
      span.length = Math.max(span.length, position + length - span.position);
      filled = span.at + span.length;
      return span.at + position - span.position;
    };
    const headAt = isSmall
      ? add(item.position, item.length, item.bytes.cheapGap ?? 0)
      : add(item.position, HEAD_BYTES, 0);
    const tailPosition = item.position + item.length - SHORT_TAIL;
    const endAt = isSmall ? headAt + item.length : add(tailPosition, SHORT_TAIL, 0) + SHORT_TAIL;
    window.items.push({ item, headAt, endAt });
  }
  return windows;
}
