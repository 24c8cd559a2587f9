// Pieces that are made only while a job needs them, so that planning and copying a million chunks holds few at a time.
import { countObjects } from "../limits.ts";
import type { ByteSource, Change, Deferred, Piece, Selection, StoredChunks } from "./source.ts";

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

export function forEachChunk(
  { chunks, numbers, change }: Selection,
  visit: (pieces: Piece[], number: number) => void,
): void {
  const stored = chunks.pieces(numbers);
  countObjects(stored.length);
  for (let at = 0; at < stored.length; at++) visit(change?.([stored[at]]) ?? [stored[at]], numbers?.[at] ?? at);
}
