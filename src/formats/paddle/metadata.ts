// `{id}.metadata`: which pieces each tensor has, and which files hold them.

import { groupBy } from "../../collections.ts";
import { numpyArrayOf } from "../../encodings/pickle/numpy.ts";
import { unpickle } from "../../encodings/pickle/read.ts";
import {
  entriesOf,
  instance,
  itemsOf,
  lookup,
  type PyDict,
  PyGlobal,
  type PyValue,
  tuple,
} from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { RestitchError } from "../../errors.ts";
import { type Box, isShape, type Shape } from "../../tensor/box.ts";
import { type DType, isDType } from "../../tensor/dtype.ts";

const MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata";
const [METADATA, PIECE, INDEX] = ["Metadata", "LocalTensorMetadata", "LocalTensorIndex"].map(
  (name) => new PyGlobal(MODULE, name),
);

export interface StoredPiece extends Box {
  /** Set if only these elements of the box, counted row by row, are stored: `[start, stop)`. */
  readonly range?: Shape;
  /** Early releases record neither. */
  readonly dtype?: DType;
  readonly globalShape?: Shape;
  /** Each holds a replica. */
  readonly files: readonly string[];
}

export interface StoredTensor {
  readonly name: string;
  readonly path: readonly string[];
  readonly pieces: readonly StoredPiece[];
}

/** Reads the metadata of any release. Its classes moved and gained fields, so only the fields count. */
export function parseMetadata(bytes: Buffer): StoredTensor[] {
  const metadata = unpickle(bytes);
  const [described, storage] = ["state_dict_metadata", "storage_metadata"].map((it) => entriesOf(lookup(metadata, it)));
  if (!described || !storage) throw new RestitchError("damaged", "it is not the metadata of a Paddle checkpoint");

  const copies = Array.from(storage, ([index, file]) => {
    const name = String(lookup(index, "tensor_key"));
    const replica = Number(lookup(index, "replica_id") ?? 0);
    return { key: placeKey(name, index), file: String(file), size: countsOf(index, "local_shape", name), replica };
  });
  const holders = groupBy(copies, ({ key }) => key);

  return Array.from(described, ([key, records]) => {
    const name = String(key);
    const pieces = (itemsOf(records) ?? []).map((record): StoredPiece => {
      const fields = ["global_offset", "local_shape", "global_shape", "flattened_range"];
      const [offset, size, globalShape, range] = fields.map((field) => countsOf(record, field, name));
      if (!offset || offset.length !== size?.length || (range && !(range[0] <= range[1]))) throw malformed(name);
      const files = (holders.get(placeKey(name, record)) ?? [])
        .filter((holder) => !holder.size || String(holder.size) === String(size))
        .sort((a, b) => a.replica - b.replica)
        .map(({ file }) => file);
      return { offset, size, range, globalShape, dtype: dtypeOf(lookup(record, "dtype"), name), files };
    });
    if (pieces.length === 0) throw malformed(name);
    const path = itemsOf(lookup(metadata, "flat_mapping", name))?.map(String);
    return { name, path: path?.join(".") === name ? path : [name], pieces };
  });
}

function placeKey(name: string, record: PyValue): string {
  return `${countsOf(record, "global_offset", name)} ${countsOf(record, "flattened_range", name)} ${name}`;
}

function countsOf(record: PyValue, field: string, tensor: string): Shape | undefined {
  const value = lookup(record, field) ?? null;
  if (value === null) return undefined;
  const counts = itemsOf(value)?.map(plainInteger);
  if (!isShape(counts)) throw malformed(tensor);
  return counts;
}

/** Offsets that were worked out with numpy stay numpy's integers. */
function plainInteger(value: PyValue): PyValue {
  const { dtype, payload } = numpyArrayOf(value) ?? {};
  if (!Buffer.isBuffer(payload)) return value;
  return dtype === "int64" ? Number(payload.readBigInt64LE()) : dtype === "int32" ? payload.readInt32LE() : value;
}

function dtypeOf(value: PyValue | undefined, tensor: string): DType | undefined {
  if (typeof value !== "string") return undefined;
  const name = value
    .toLowerCase()
    .replace(/^fp(?=\d+$)/, "float")
    .replace(/^(bf|uint)16$/, "bfloat16");
  if (isDType(name)) return name;
  throw new RestitchError("unsupported", `its dtype ${value} is unknown`, { tensor });
}

function malformed(tensor: string): RestitchError {
  return new RestitchError("damaged", "its entry in the metadata is malformed", { tensor });
}

/** As Paddle 3.3 writes it. Paddle hashes these records, so every field is set, and with tuples. */
export function pickleMetadata(tensors: readonly StoredTensor[]): Buffer {
  const [described, storage, mapping]: PyDict[] = [new Map(), new Map(), new Map()];
  for (const { name, path, pieces } of tensors) {
    const records = pieces.map(({ offset, size, range, dtype, globalShape, files }) => {
      const place = {
        global_offset: tuple(...offset),
        local_shape: tuple(...size),
        is_flattened: range !== undefined,
        flattened_range: range ? tuple(...range) : null,
      };
      storage.set(instance(INDEX, { tensor_key: name, ...place, replica_id: null }), files[0]);
      return instance(PIECE, { ...place, dtype: dtype ?? null, global_shape: tuple(...(globalShape ?? size)) });
    });
    described.set(name, records);
    mapping.set(name, tuple(...path));
  }
  return pickle(
    instance(METADATA, { state_dict_metadata: described, storage_metadata: storage, flat_mapping: mapping }),
  );
}
