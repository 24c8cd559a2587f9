// What the header of a zarr array says, in version 2 or 3.
import { RestitchError } from "../../errors.ts";
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import { isShape, type Shape, volume } from "../../tensor/box.ts";
import { type DType, isDType } from "../../tensor/dtype.ts";

export interface ZarrHeader {
  /** Under numpy's name, which is also torch's where torch has the type. */
  readonly dtype: string;
  readonly shape: Shape;
  /** Chunks at the edges are padded to this shape too. */
  readonly chunkShape: Shape;
  readonly isCompressed: boolean;
  /** Whether each chunk is a shard: its one inner chunk, and then an index. */
  readonly isSharded: boolean;
  readonly fillsWithZeros: boolean;
  keyOf(index: readonly number[]): string;
}

/** Zarr 2 has other names for these. */
const NUMPY_CODES: Partial<Record<DType, string>> = {
  bool: "|b1",
  uint8: "|u1",
  int8: "|i1",
  uint16: "<u2",
  int16: "<i2",
  uint32: "<u4",
  int32: "<i4",
  uint64: "<u8",
  int64: "<i8",
  float16: "<f2",
  float32: "<f4",
  float64: "<f8",
  complex64: "<c8",
  complex128: "<c16",
};

/** As the writer needs it. */
export function zarr2Header(dtype: DType, shape: Shape, chunks: Shape): JsonObject {
  const plain = { compressor: null, fill_value: null, filters: null, order: "C", dimension_separator: "." };
  return { zarr_format: 2, dtype: NUMPY_CODES[dtype] ?? dtype, shape, chunks, ...plain };
}

/** Follows keys and indexes into JSON of any form. */
export function field(json: unknown, ...keys: (string | number)[]): unknown {
  return keys.reduce((value, key) => (value as JsonObject | undefined)?.[key], json);
}

function assertIs(what: string, value: unknown, ...known: unknown[]): void {
  if (known.some((each) => JSON.stringify(each) === JSON.stringify(value))) return;
  throw new RestitchError(
    "unsupported",
    `zarr arrays with ${what} ${JSON.stringify(value)?.slice(0, 80)} are not read`,
  );
}

function gridOf(shape: unknown, chunkShape: unknown): Pick<ZarrHeader, "shape" | "chunkShape"> {
  if (isShape(shape) && isShape(chunkShape) && shape.length === chunkShape.length) {
    const isSound = [shape, chunkShape].every((it) => Number.isSafeInteger(volume(it)));
    if (isSound && (volume(chunkShape) > 0 || volume(shape) === 0)) return { shape, chunkShape };
  }
  throw new RestitchError("damaged", "its zarr header has no sound shape and chunk shape");
}

function dtypeOf(name: unknown): string {
  if (typeof name !== "string") throw new RestitchError("damaged", "its zarr header has no dtype");
  return isDType(name) ? name : (Object.entries(NUMPY_CODES).find(([, code]) => code === name)?.[0] ?? name);
}

const isZero = (fill: unknown): boolean => [fill].flat().every((part) => [null, false, 0].includes(part as null));

export function parseZarr2(json: JsonObject): ZarrHeader {
  const { compressor, dimension_separator: separator = "." } = json;
  assertIs("the order", json.order, "C");
  assertIs("the filters", json.filters, null, undefined, []);
  assertIs("the compressor", isJsonObject(compressor) ? compressor.id : compressor, "zstd", null);
  assertIs("the separator", separator, ".", "/");
  return {
    dtype: dtypeOf(json.dtype),
    ...gridOf(json.shape, json.chunks),
    isCompressed: compressor !== null,
    isSharded: false,
    fillsWithZeros: isZero(json.fill_value),
    keyOf: (index) => index.join(separator as string) || "0",
  };
}

const namesOf = (codecs: unknown): unknown[] => [codecs].flat().map((codec) => field(codec, "name"));

export function parseZarr3(json: JsonObject): ZarrHeader {
  const grid = gridOf(json.shape, field(json, "chunk_grid", "configuration", "chunk_shape"));
  const separator = field(json, "chunk_key_encoding", "configuration", "separator") ?? "/";
  assertIs("the key encoding", field(json, "chunk_key_encoding", "name"), "default");
  assertIs("the separator", separator, ".", "/");
  const isSharded = field(json, "codecs", 0, "name") === "sharding_indexed";
  const inner = isSharded ? field(json, "codecs", 0, "configuration") : json;
  if (isSharded) {
    assertIs("the codecs", namesOf(json.codecs), ["sharding_indexed"]);
    assertIs("shards that are cut into chunks of", field(inner, "chunk_shape"), grid.chunkShape);
    assertIs("the index codecs", namesOf(field(inner, "index_codecs")), ["bytes", "crc32c"]);
    assertIs("the index location", field(inner, "index_location"), "end", undefined);
  }
  const codecs = namesOf(field(inner, "codecs"));
  assertIs("the codecs", codecs, ["bytes"], ["bytes", "zstd"]);
  assertIs("the byte order", field(inner, "codecs", 0, "configuration", "endian"), "little", undefined);
  return {
    dtype: dtypeOf(json.data_type),
    ...grid,
    isCompressed: codecs.includes("zstd"),
    isSharded,
    fillsWithZeros: isZero(json.fill_value),
    keyOf: (index) => ["c", ...index].join(separator as string),
  };
}
