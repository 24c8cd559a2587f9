// Pieces that are made only while a job needs them, so that planning and copying a million chunks holds few at a time.
import { countObjects } from "../limits.ts";
import type { ByteSource, Change, Deferred, Piece, Selection, StoredChunks } from "./source.ts";

/** A part makes all the pieces of each chunk that it reaches into. That pays only while a chunk has this few. */
const MAX_PIECES_PER_CHUNK = 16;

/** The chunks as they are stored: by default, all of them. */
export function selectionOf(chunks: StoredChunks, numbers?: readonly number[]): Selection {
  return { chunks, numbers, change: undefined, isCut: false };
}

function piecesOf({ chunks, change }: Selection, numbers: Selection["numbers"]): Piece[] {
  const stored = chunks.pieces(numbers);
  countObjects(stored.length);
  return change ? change(stored) : stored;
}

export function makePieces(deferred: Deferred): Piece[] {
  return joined(deferred, (selection) => piecesOf(selection, selection.numbers));
}

export function makeFirstPiece([selection]: Deferred): Piece {
  return piecesOf(selection, [selection.numbers?.[0] ?? 0])[0];
}

export function chunkCount(deferred: Deferred): number {
  return deferred.reduce((count, { chunks, numbers }) => count + (numbers ?? chunks.files).length, 0);
}

export function chunkFiles(deferred: Deferred): readonly ByteSource[] {
  return joined(deferred, ({ chunks: { files, hasLost }, numbers }) => {
    const selected = numbers?.map((number) => files[number]) ?? files;
    return (hasLost ? selected.filter(Boolean) : selected) as readonly ByteSource[];
  });
}

function joined<T, List extends readonly T[]>(deferred: Deferred, listOf: (it: Selection) => List): List | T[] {
  return deferred.length === 1 ? listOf(deferred[0]) : deferred.flatMap(listOf);
}

/** With one more change. It must leave a piece of every chunk, and all elements unless they are marked `asCut`. */
export function changed(deferred: Deferred, next: Change): Deferred {
  return deferred.map(({ chunks, numbers, change, isCut }) => ({
    chunks,
    numbers,
    change: change ? chain(change, next) : next,
    isCut,
  }));
}

export function asCut(deferred: Deferred): Deferred {
  return deferred.map(({ chunks, numbers, change }) => ({ chunks, numbers, change, isCut: true }));
}

/** On its own, since a closure holds on to all that its neighbours use. */
function chain(first: Change, second: Change): Change {
  return (pieces) => second(first(pieces));
}

/** Only the chunks that have a wanted piece. */
export function chunksWhere(deferred: Deferred, isWanted: (piece: Piece, chunkId: number) => boolean): Deferred {
  return deferred.flatMap((selection) => {
    const numbers: number[] = [];
    forEachChunk(selection, (pieces, number) => {
      if (pieces.some((piece) => isWanted(piece, selection.chunks.firstId + number))) numbers.push(number);
    });
    if (numbers.length === chunkCount([selection])) return selection;
    return numbers.length > 0 ? { ...selection, numbers: numbers.slice() } : [];
  });
}

function forEachChunk({ chunks, numbers, change }: Selection, visit: (pieces: Piece[], number: number) => void): void {
  const stored = chunks.pieces(numbers);
  countObjects(stored.length);
  for (let at = 0; at < stored.length; at++) visit(change?.([stored[at]]) ?? [stored[at]], numbers?.[at] ?? at);
}

/**
 * `chunksWhere` for each part of an axis, in one pass and with no object for a part until it is asked for. `bounds` are
 * the parts' starts and the axis's end. Nothing is given where the pieces are better listed.
 */
export function chunksByPart(
  deferred: Deferred,
  axis: number,
  bounds: readonly number[],
): ((part: number) => Deferred) | undefined {
  const reached = Array.from({ length: bounds.length - 1 }, (): number[] => []);
  let cuts = false;
  let isFragmented = false;
  for (const [index, selection] of deferred.entries()) {
    forEachChunk(selection, (pieces, number) => {
      isFragmented ||= pieces.length > MAX_PIECES_PER_CHUNK;
      let parts = 0;
      for (const { offset, size } of isFragmented ? [] : pieces) {
        for (let part = partAt(bounds, offset[axis]); bounds[part] < offset[axis] + size[axis]; part++) {
          const pairs = reached[part];
          const isKnown = pairs.at(-2) === index && pairs.at(-1) === number;
          if (isKnown || bounds[part + 1] === bounds[part]) continue;
          pairs.push(index, number);
          cuts ||= ++parts > 1;
        }
      }
    });
    if (isFragmented) return undefined;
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

/** `table` has a list for each part, of pairs: a selection's index, and a chunk's number. */
function partsFrom(deferred: Deferred, table: Int32Array): (part: number) => Deferred {
  return (part) => {
    const selections: Selection[] = [];
    for (let from = table[part], to = from; from < table[part + 1]; from = to) {
      while (to < table[part + 1] && table[to] === table[from]) to += 2;
      const numbers = new Array<number>((to - from) / 2);
      for (let at = 0; at < numbers.length; at++) numbers[at] = table[from + 2 * at + 1];
      const { chunks, change, isCut } = deferred[table[from]];
      selections.push({ chunks, numbers, change, isCut });
    }
    return selections;
  };
}
