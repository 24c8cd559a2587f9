// Zarr arrays as tensors, with a piece for each chunk.
import { limiter, mapConcurrently, REQUESTS_IN_FLIGHT } from "../../concurrency.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { MAX_AXES, MAX_BROADCAST_BYTES, MAX_RANKS, MAX_TEXT_BYTES, overLimit } from "../../limits.ts";
import { readRange } from "../../storage/bytes.ts";
import { decodedBytes } from "../../storage/decoded.ts";
import { parseJsonObject } from "../../storage/json.ts";
import { zeros } from "../../storage/zeros.ts";
import { rowMajorStrides, type Shape, unravel, volume } from "../../tensor/box.ts";
import { type DType, isDType, itemSize } from "../../tensor/dtype.ts";
import { assemble } from "../../tensor/primitives.ts";
import type { ByteRange, Source, Unpacker } from "../../tensor/source.ts";
import { type Tensor, tensorOver } from "../../tensor/tensor.ts";
import { endsInItsCrc } from "./crc32c.ts";
import { ZARR2_HEADER, ZARR3_HEADER } from "./files.ts";
import type { Store } from "./store.ts";
import { parseZarr2, parseZarr3, type ZarrHeader } from "./zarr-header.ts";

/** An offset, a length, and their CRC. */
const SHARD_INDEX_BYTES = 20;
/** A chunk is usually one device's shard. */
const MAX_CHUNKS = MAX_RANKS;
/** Four bytes can stand for a block of 128 KiB. */
const GREATEST_ZSTD_RATIO = 2 ** 15;

/** The arrays of one store. */
export class ZarrReader {
  /** The arrays that lack a chunk file, where nothing says whether it was lost or all zeros. */
  readonly doubtful = new Set<string>();
  /** The arrays whose dtype restitch does not have, with that dtype. */
  readonly unreadable = new Map<string, string>();
  readonly #store: Store;
  readonly #isZarr3: boolean;
  readonly #storesZeros: boolean;
  readonly #inTurn = limiter(REQUESTS_IN_FLIGHT);

  constructor(store: Store, { isZarr3, storesZeros }: { isZarr3: boolean; storesZeros: boolean }) {
    this.#store = store;
    this.#isZarr3 = isZarr3;
    this.#storesZeros = storesZeros;
  }

  async read(name: string): Promise<Tensor | undefined> {
    const header = await errorsAbout({ file: this.#store.folder.path, tensor: name }, () => this.#readHeader(name));
    const { dtype, shape, chunkShape } = header;
    if (!isDType(dtype)) return void this.unreadable.set(name, dtype);
    if (volume(shape) === 0) return assemble(dtype, shape, []);
    const counts = shape.map((length, axis) => Math.ceil(length / chunkShape[axis]));
    if (shape.length > MAX_AXES || volume(counts) > MAX_CHUNKS)
      throw overLimit(`${JSON.stringify(name)} has over ${MAX_AXES} axes or ${MAX_CHUNKS} chunks`);
    const indexes = Array.from({ length: volume(counts) }, (_, flat) => unravel(counts, flat));
    const parts = await mapConcurrently(indexes, async (index) => {
      const offset = index.map((at, axis) => at * chunkShape[axis]);
      const size = shape.map((length, axis) => Math.min(chunkShape[axis], length - offset[axis]));
      const source = await orDamaged(dtype, () => this.#chunk(name, header.keyOf(index), header, dtype));
      return { offset, tensor: source ? tensorOver(source, size, 0, rowMajorStrides(chunkShape)) : zeros(dtype, size) };
    });
    return assemble(dtype, shape, parts);
  }

  async #readHeader(name: string): Promise<ZarrHeader> {
    const key = `${name}/${this.#isZarr3 ? ZARR3_HEADER : ZARR2_HEADER}`;
    const range = await this.#inTurn(() => this.#store.get(key));
    if (!range) throw this.#missing(key, "the array's header");
    const { bytes, position, length } = range;
    if (length > MAX_TEXT_BYTES) throw overLimit(`its header has over ${MAX_TEXT_BYTES} bytes`, bytes.name);
    const json = parseJsonObject(String(await readRange(bytes, position, length)), bytes.name);
    return this.#isZarr3 ? parseZarr3(json) : parseZarr2(json);
  }

  /** Nothing, for a chunk of zeros that was left out. */
  async #chunk(name: string, key: string, header: ZarrHeader, dtype: DType): Promise<Source | undefined> {
    const range = await this.#inTurn(() => this.#store.get(`${name}/${key}`));
    const shape = header.chunkShape;
    if (range && !header.isSharded) return elementsIn(range, dtype, shape, header.isCompressed);
    if (range) return { kind: "packed", ...range, dtype, shape, name, unpacker: SHARDS[Number(header.isCompressed)] };
    if (this.#storesZeros || !header.fillsWithZeros || volume(header.shape) * itemSize(dtype) > MAX_BROADCAST_BYTES)
      throw this.#missing(`${name}/${key}`, `chunk ${key}`);
    if (!this.#store.hasIndex) this.doubtful.add(name);
    return undefined;
  }

  #missing(key: string, what: string): RestitchError {
    const { folder, hasIndex } = this.#store;
    return new RestitchError("damaged", `${what} is missing`, {
      file: (hasIndex ? folder : folder.child(key)).path,
      hint: "Its save, copy or download may not have finished",
    });
  }
}

/** Damage to one chunk fails only the jobs that need it. */
async function orDamaged<T>(dtype: DType, find: () => Promise<T>): Promise<T | Source> {
  try {
    return await find();
  } catch (error) {
    if (!(error instanceof RestitchError) || error.code !== "damaged") throw error;
    return { kind: "damaged", dtype, error };
  }
}

function elementsIn(range: ByteRange, dtype: DType, shape: Shape, isCompressed: boolean): Source {
  const length = volume(shape) * itemSize(dtype);
  if (isCompressed ? length > range.length * GREATEST_ZSTD_RATIO : length !== range.length) {
    const reason = `the chunk at byte ${range.position} has ${range.length} bytes, and its elements take ${length}`;
    throw new RestitchError("damaged", reason, { file: range.bytes.name });
  }
  if (!isCompressed) return { kind: "stored", dtype, ...range };
  return { kind: "stored", dtype, bytes: decodedBytes(range, "zstd", length), position: 0, length };
}

async function innerChunkOf({ bytes, position, length }: ByteRange): Promise<ByteRange> {
  const room = length - SHARD_INDEX_BYTES;
  const index = room < 0 ? undefined : await readRange(bytes, position + room, SHARD_INDEX_BYTES);
  if (index && endsInItsCrc(index)) {
    const [offset, inner] = [0, 8].map((at) => Number(index.readBigUInt64LE(at)));
    if (offset + inner <= room) return { bytes, position: position + offset, length: inner };
  }
  const reason = `the index of the shard at byte ${position} does not match its checksum, or points outside it`;
  throw new RestitchError("damaged", reason, { file: bytes.name });
}

/** For plain shards, and for compressed ones. */
const SHARDS = [false, true].map(
  (isCompressed): Unpacker => ({
    async unpack(shards) {
      await mapConcurrently(shards, async (shard) => {
        const { dtype, shape } = shard;
        const source = await orDamaged(dtype, async () =>
          elementsIn(await innerChunkOf(shard), dtype, shape, isCompressed),
        );
        shard.content = { source, start: 0, strides: rowMajorStrides(shape) };
      });
    },
  }),
);
