// What `paddle.distributed.save_state_dict` writes: the metadata, and a `paddle.save` file for each rank.

import { mapConcurrently } from "../../concurrency.ts";
import { entriesOf, type PyDict } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError, withDetails } from "../../errors.ts";
import type { Entry } from "../../state/entry.ts";
import { readAll } from "../../storage/bytes.ts";
import type { Place } from "../../storage/place.ts";
import type { FileInfo } from "../../storage/storage.ts";
import { fitsIn, formatBox, formatShape, type Shape, sameShape, volume } from "../../tensor/box.ts";
import { reshape } from "../../tensor/compose.ts";
import type { DType } from "../../tensor/dtype.ts";
import { assemble } from "../../tensor/primitives.ts";
import { Tensor, tensorOver } from "../../tensor/tensor.ts";
import { missingRanks } from "../missing-ranks.ts";
import type { ListedFolder, Listing } from "../reader.ts";
import { internalNames, reinterpret, STORED_AS } from "./arrays.ts";
import { parseMetadata, type StoredPiece, type StoredTensor } from "./metadata.ts";
import { DATA_FILE } from "./names.ts";
import { readPaddleFile } from "./read-file.ts";

const STALE_HINT = "Paddle keeps the old metadata when it saves into a folder again, so two saves may be mixed";

/** A rank's arrays, or why they cannot be had. */
type RankFiles = ReadonlyMap<string, PyDict | RestitchError>;

/** Reads the save with this id. A file that is missing or damaged harms only the tensors that need it. */
export async function readPaddleFolder(
  { folder, listing, options: { check } }: ListedFolder,
  id: number,
): Promise<{ entries: Entry[]; ranks: number; losses: string[] }> {
  const tensors = await readMetadata(folder, listing, `${id}.metadata`);
  const names = [...new Set(tensors.flatMap(({ pieces }) => pieces.flatMap(({ files }) => files)))];
  const absent = names.filter((name) => !listing.has(name));
  const missing = missingRanks(folder, absent, (name) => DATA_FILE.exec(name)?.[1]);
  const files: RankFiles = new Map(
    await mapConcurrently(names, async (name) => {
      const info = listing.get(name);
      return [name, info ? await readRank(folder.child(name), info, check) : missing] as const;
    }),
  );

  const known = new Set(tensors.map(({ name }) => name));
  const losses = [...files].flatMap(([file, arrays]) => {
    const unlisted = arrays instanceof Map ? [...arrays.keys()].filter((key) => !known.has(String(key))) : [];
    if (unlisted.length === 0) return [];
    return `${file} holds what the metadata does not list, and that is left out: ${unlisted.join(", ")}. ${STALE_HINT}`;
  });
  const ranks = [...names, ...listing.keys()].reduce((count, name) => {
    const [, rank, ofId] = DATA_FILE.exec(name) ?? [];
    return Number(ofId) === id ? Math.max(count, Number(rank) + 1) : count;
  }, 1);
  const entries = tensors.map((it) => ({ name: it.name, path: it.path, value: stitch(it, files, folder) }));
  return { entries, ranks, losses };
}

async function readMetadata(folder: Place, listing: Listing, name: string): Promise<StoredTensor[]> {
  if (!listing.has(name)) {
    const hint = "If it is on another node, give that node's folder too";
    throw new RestitchError("damaged", `${name} is missing`, { file: folder.path, hint });
  }
  const bytes = await folder.child(name).open(listing.get(name));
  return errorsAbout({ file: bytes.name }, async () => parseMetadata(await readAll(bytes)));
}

async function readRank(file: Place, info: FileInfo, check?: boolean): Promise<PyDict | RestitchError> {
  try {
    const arrays = entriesOf(await readPaddleFile(await file.open(info), { check }));
    return arrays ?? new RestitchError("damaged", "it holds no dict of tensors", { file: file.path });
  } catch (error) {
    if (error instanceof RestitchError && error.code !== "io") return error;
    throw error;
  }
}

function stitch({ name, pieces }: StoredTensor, files: RankFiles, folder: Place): Tensor {
  const fault = (reason: string, file?: string): RestitchError => {
    const { path } = file ? folder.child(file) : folder;
    return new RestitchError("damaged", reason, { file: path, tensor: name, hint: STALE_HINT });
  };
  const arrayIn = (file: string): Tensor | RestitchError => {
    const arrays = files.get(file);
    if (!(arrays instanceof Map)) return withDetails(arrays, { tensor: name }) as RestitchError;
    const array = arrays.get(name);
    return array instanceof Tensor ? array : fault("the metadata lists it, and the file does not hold it", file);
  };

  const arrays = pieces.flatMap((piece) => piece.files.map(arrayIn));
  const sample = arrays.find((array) => array instanceof Tensor);
  const dtype = pieces[0].dtype ?? sample?.dtype;
  if (!dtype) throw arrays[0] ?? fault("the metadata does not say which file holds it");
  const shape = pieces[0].globalShape ?? extentOf(pieces);
  const damaged = (error: RestitchError, size: Shape): Tensor => tensorOver({ kind: "damaged", dtype, error }, size);

  const stored = pieces.filter((piece) => volume(storedShape(piece)) > 0);
  const stray = stored.find(
    (piece) =>
      !fitsIn(piece, shape) ||
      !sameShape(piece.globalShape ?? shape, shape) ||
      (piece.range?.[1] ?? 0) > volume(piece.size),
  );
  if (stray) {
    const reason = `the ranks disagree on its shape: piece ${formatBox(stray)} is no part of ${formatShape(shape)}`;
    return damaged(new RestitchError("damaged", reason, { file: folder.path, tensor: name }), shape);
  }

  const parts = stored.flatMap((piece) => {
    const expected = storedShape(piece);
    const replicas = piece.files.map((file) => {
      const array = arrayIn(file);
      if (!(array instanceof Tensor)) return damaged(array, expected);
      if (matches(array, dtype, piece)) return reshape(reinterpret(array, dtype), expected);
      const found = `${array.dtype} ${formatShape(array.shape)}`;
      return damaged(fault(`it is ${found}, and the metadata says ${dtype} ${formatShape(expected)}`, file), expected);
    });
    // With no replica this leaves a hole, which is named when the tensor is needed.
    return replicas.map((array) => ({ tensor: unflatten(array, piece), offset: piece.offset }));
  });
  const tensor = assemble(dtype, shape, parts);
  const internalName = sample && internalNames.get(sample);
  if (internalName) internalNames.set(tensor, internalName);
  return tensor;
}

function storedShape({ size, range }: StoredPiece): Shape {
  return range ? [range[1] - range[0]] : size;
}

function matches(array: Tensor, dtype: DType, piece: StoredPiece): boolean {
  if (array.dtype !== dtype && array.dtype !== STORED_AS.get(dtype)) return false;
  const expected = storedShape(piece);
  // Early releases have no scalars, and store them with shape [1].
  return piece.range || expected.length === 0 ? array.count === volume(expected) : sameShape(array.shape, expected);
}

/** The piece's box, with holes where a flat range does not reach. */
function unflatten(array: Tensor, { size, range }: StoredPiece): Tensor {
  return range ? reshape(assemble(array.dtype, [volume(size)], [{ tensor: array, offset: [range[0]] }]), size) : array;
}

function extentOf(pieces: readonly StoredPiece[]): Shape {
  const filled = pieces.filter(({ size }) => volume(size) > 0);
  const boxes = filled.length > 0 ? filled : pieces;
  return boxes[0].size.map((_, axis) => boxes.reduce((end, it) => Math.max(end, it.offset[axis] + it.size[axis]), 0));
}
