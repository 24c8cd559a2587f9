import { groupBy } from "../../collections.ts";
import { limiter, mapConcurrently, REQUESTS_IN_FLIGHT } from "../../concurrency.ts";
import { RestitchError, withDetails } from "../../errors.ts";
import type { Entry } from "../../state/entry.ts";
import { cutShort } from "../../storage/bytes.ts";
import { whileOpen } from "../../storage/open-file.ts";
import type { Place } from "../../storage/place.ts";
import { fitsIn, formatBox, formatShape, rowMajorStrides, type Shape, sameShape, volume } from "../../tensor/box.ts";
import { type ChunkIndex, ChunksInFiles } from "../../tensor/chunks.ts";
import { tilesExactly } from "../../tensor/cover.ts";
import { selectionOf } from "../../tensor/deferred.ts";
import type { ByteSource, Deferred, Source, Unpacker } from "../../tensor/source.ts";
import { type Piece, Tensor } from "../../tensor/tensor.ts";
import type { Sharding } from "./chunk-table.ts";
import type { Chunk, IndexEntry, ItemPlace } from "./index-file.ts";
import { ItemReader } from "./items.ts";

type ObjectEntry = IndexEntry & { kind: "object" };
type TensorEntry = IndexEntry & { kind: "tensor" };
export type ObjectValue = Pick<Entry, "value" | "damage">;

const isFilled = ({ size }: Chunk): boolean => volume(size) > 0;

/** Several chunks that are not empty, and tile a shape. */
interface Tiling {
  readonly shape: Shape;
  readonly count: number;
  /** Their numbers among all the chunks, if that differs. */
  readonly numbers: readonly number[] | undefined;
}

function findTiling({ shape, chunks: list }: TensorEntry): Tiling | undefined {
  const chunks = list.slice();
  const filled = chunks.filter(isFilled);
  if (filled.length < 2 || !filled.every((chunk) => fitsIn(chunk, shape)) || !tilesExactly(shape, filled))
    return undefined;
  // FSDP's empty chunks come last, which leaves the others their numbers.
  const isFilledFirst = chunks[filled.length - 1] === filled.at(-1);
  const numbers = isFilledFirst ? undefined : [...chunks.keys()].filter((number) => isFilled(chunks[number]));
  return { shape, count: filled.length, numbers };
}

/** One tensor's chunks that are not empty. */
class FilledChunks implements ChunkIndex {
  readonly unpacker: Unpacker;
  readonly #entry: TensorEntry;
  readonly #numbers: Tiling["numbers"];
  readonly #items: Items;

  constructor(entry: TensorEntry, { numbers }: Tiling, items: Items) {
    this.unpacker = items.plain;
    this.#entry = entry;
    this.#numbers = numbers;
    this.#items = items;
  }

  chunkAt(number: number): Chunk {
    return this.#entry.chunks.at(this.#numbers?.[number] ?? number) as Chunk;
  }

  whyLost(number: number): RestitchError {
    return this.#items.bytesAt(this.chunkAt(number).place, this.#entry.name) as RestitchError;
  }
}

/** Turns the index's entries into values. A missing or short file damages only what lies in it. */
export class Items {
  readonly #folder: Place;
  readonly #files: ReadonlyMap<string, ByteSource | undefined>;
  readonly #missing: RestitchError;
  #latestMissing: RestitchError | undefined;
  readonly plain: ItemReader;
  readonly #compressed: ItemReader;
  readonly #tilings = new Map<Sharding, Tiling>();

  constructor(
    folder: Place,
    files: ReadonlyMap<string, ByteSource | undefined>,
    missing: RestitchError,
    check: boolean,
  ) {
    this.#folder = folder;
    this.#files = files;
    this.#missing = missing;
    this.plain = new ItemReader({ check, compressed: false });
    this.#compressed = new ItemReader({ check, compressed: true });
  }

  /** The chunks are judged now. If they tile the tensor, they become pieces only when a job needs them. */
  tensor(entry: TensorEntry): Tensor {
    const pieces = this.#deferredPieces(entry) ?? this.#piecesOf(entry, entry.chunks.slice().filter(isFilled));
    return new Tensor(entry.dtype, entry.shape, pieces);
  }

  #deferredPieces(entry: TensorEntry): Deferred | undefined {
    const { sharding } = entry.chunks;
    const tiling = (sharding && this.#tilings.get(sharding)) ?? findTiling(entry);
    if (!tiling || !sameShape(tiling.shape, entry.shape)) return undefined;
    if (sharding) this.#tilings.set(sharding, tiling);
    const chunks = new FilledChunks(entry, tiling, this);
    const files = new Array<ByteSource | undefined>(tiling.count);
    for (let number = 0; number < files.length; number++) {
      const { place } = chunks.chunkAt(number);
      if (place?.transforms?.length) return undefined;
      files[number] = this.#fileWith(place);
    }
    return [selectionOf(new ChunksInFiles(entry, files, chunks))];
  }

  /** The item's file, if the item is all there. */
  #fileWith(place: ItemPlace | undefined): ByteSource | undefined {
    const bytes = place && this.#files.get(place.file);
    return place && bytes && place.position + place.length <= bytes.size ? bytes : undefined;
  }

  #piecesOf({ name, dtype, shape }: TensorEntry, chunks: readonly Chunk[]): Piece[] {
    const pieces: Piece[] = [];
    for (const chunk of chunks) {
      const { offset, size, place } = chunk;
      if (!fitsIn(chunk, shape)) {
        const reason = `chunk ${formatBox(chunk)} lies outside its shape ${formatShape(shape)}`;
        throw new RestitchError("damaged", reason, { file: this.#folder.path, tensor: name });
      }
      const bytes = this.bytesAt(place, name);
      const source: Source =
        bytes instanceof RestitchError || !place
          ? { kind: "damaged", dtype, error: bytes as RestitchError }
          : {
              kind: "packed",
              dtype,
              shape: size,
              name,
              bytes,
              position: place.position,
              length: place.length,
              unpacker: this.#readerFor(place, name),
              content: undefined,
            };
      const previous = pieces.at(-1);
      const strides = previous && sameShape(previous.size, size) ? previous.strides : rowMajorStrides(size);
      pieces.push({ offset, size, source, start: 0, strides });
    }
    return pieces;
  }

  /** Each file is opened once for all the objects in it. */
  async objects(entries: readonly ObjectEntry[]): Promise<Map<ObjectEntry, ObjectValue>> {
    const found = new Map<ObjectEntry, ObjectValue>();
    const readable = entries.flatMap((entry) => {
      const bytes = this.bytesAt(entry.place, entry.name);
      if (!(bytes instanceof RestitchError)) return { bytes, entry };
      found.set(entry, { value: null, damage: bytes });
      return [];
    });
    const inTurn = limiter(REQUESTS_IN_FLIGHT);
    await mapConcurrently([...groupBy(readable, ({ bytes }) => bytes)], ([bytes, inFile]) =>
      whileOpen(bytes, (held) =>
        mapConcurrently(inFile, async ({ entry }) =>
          found.set(entry, await inTurn(() => this.#object(entry, bytes, held))),
        ),
      ),
    );
    return found;
  }

  async #object({ name, ...entry }: ObjectEntry, bytes: ByteSource, held: ByteSource): Promise<ObjectValue> {
    const place = entry.place as ItemPlace;
    try {
      const item = { bytes, position: place.position, length: place.length };
      return { value: await this.#readerFor(place, name).readValue(item, held) };
    } catch (cause) {
      const damage = withDetails(cause, { file: bytes.name, tensor: name });
      if (!(damage instanceof RestitchError) || damage.code === "io") throw damage;
      return { value: null, damage };
    }
  }

  bytesAt(place: ItemPlace | undefined, tensor: string): ByteSource | RestitchError {
    if (!place)
      return new RestitchError("damaged", "the index does not say where its data is", {
        file: this.#folder.path,
        tensor,
      });
    const bytes = this.#files.get(place.file);
    if (!bytes) {
      // One error serves all of a tensor's chunks, of which a rank that sees few files lacks nearly all.
      if (this.#latestMissing?.tensor !== tensor)
        this.#latestMissing = withDetails(this.#missing, { tensor }) as RestitchError;
      return this.#latestMissing;
    }
    const end = place.position + place.length;
    return end > bytes.size ? cutShort(bytes.name, end, bytes.size, tensor) : bytes;
  }

  #readerFor({ transforms = [] }: ItemPlace, tensor: string): ItemReader {
    if (transforms.length === 0) return this.plain;
    if (transforms.length === 1 && transforms[0] === "stream.zstd/1") return this.#compressed;
    const reason = `it is stored through ${transforms.join(" and ")}, and only zstd is known`;
    throw new RestitchError("unsupported", reason, { file: this.#folder.path, tensor });
  }
}
