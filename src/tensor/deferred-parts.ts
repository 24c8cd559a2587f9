// Cuts an axis of a deferred tensor into many parts, in one pass, and with no object for a part until it is asked for.
import { asCut, changed, forEachChunk } from "./deferred.ts";
import type { Change, Deferred, Selection } from "./source.ts";

/** A part makes all the pieces of each chunk that it reaches into. That pays only while a chunk has this few. */
const MAX_PIECES_PER_CHUNK = 16;

/** A piece: the index of its selection, the number of its chunk, and which of that chunk's pieces it is. */
type Address = [selection: number, number: number, nth: number];
const ADDRESS_LENGTH = 3;
/** In place of `nth`. */
const ONLY_PIECE = -1;

/**
 * Gives the pieces that reach into each part. `bounds` are the parts' starts and the axis's end. Nothing is given where
 * the pieces are better listed.
 */
export function piecesByPart(
  deferred: Deferred,
  axis: number,
  bounds: readonly number[],
): ((part: number) => Deferred) | undefined {
  const all: { start: number; end: number; address: Address }[] = [];
  let isFragmented = false;
  for (const [index, selection] of deferred.entries()) {
    forEachChunk(selection, (pieces, number) => {
      isFragmented ||= pieces.length > MAX_PIECES_PER_CHUNK;
      for (const [nth, { offset, size }] of isFragmented ? [] : pieces.entries()) {
        const address: Address = [index, number, pieces.length > 1 ? nth : ONLY_PIECE];
        all.push({ start: offset[axis], end: offset[axis] + size[axis], address });
      }
    });
    if (isFragmented) return undefined;
  }
  const reached = Array.from({ length: bounds.length - 1 }, (): number[] => []);
  let cuts = false;
  // In the order that listed pieces get. It is part of a plan's fingerprint, by which unfinished work is recognised.
  for (const { start, end, address } of all.sort((a, b) => a.start - b.start)) {
    const first = partAt(bounds, start);
    cuts ||= end > bounds[first + 1];
    for (let part = first; bounds[part] < end; part++)
      if (bounds[part + 1] > bounds[part]) reached[part].push(...address);
  }
  return partsFrom(cuts ? asCut(deferred) : deferred, packed(reached));
}

/** The last part that starts at or before `index`. */
function partAt(bounds: readonly number[], index: number): number {
  let low = 0;
  for (let high = bounds.length - 1; high - low > 1; ) {
    const middle = (low + high) >> 1;
    if (bounds[middle] <= index) low = middle;
    else high = middle;
  }
  return low;
}

/** The lists end to end, after a table of where each one starts and the last one ends. */
function packed(lists: readonly number[][]): Int32Array {
  const table = new Int32Array(lists.reduce((sum, { length }) => sum + length, lists.length + 1));
  table[0] = lists.length + 1;
  for (const [at, list] of lists.entries()) {
    table.set(list, table[at]);
    table[at + 1] = table[at] + list.length;
  }
  return table;
}

/** `table` has a list of addresses for each part. Neighbours that are whole chunks of one selection stay together. */
function partsFrom(deferred: Deferred, table: Int32Array): (part: number) => Deferred {
  return (part) => {
    const selections: Selection[] = [];
    for (let from = table[part], to = from; from < table[part + 1]; from = to) {
      const [index, nth] = [table[from], table[from + 2]];
      do to += ADDRESS_LENGTH;
      while (nth === ONLY_PIECE && to < table[part + 1] && table[to] === index && table[to + 2] === nth);
      const numbers = new Array<number>((to - from) / ADDRESS_LENGTH);
      for (let at = 0; at < numbers.length; at++) numbers[at] = table[from + ADDRESS_LENGTH * at + 1];
      const { chunks, change, isCut } = deferred[index];
      const selection = { chunks, numbers, change, isCut };
      selections.push(nth === ONLY_PIECE ? selection : asCut(changed([selection], taking(nth)))[0]);
    }
    return selections;
  };
}

/** Only for a selection of one chunk. */
function taking(nth: number): Change {
  return (pieces) => [pieces[nth]];
}
