import { groupBy } from "../../collections.ts";
import { limiter, mapConcurrently, REQUESTS_IN_FLIGHT } from "../../concurrency.ts";
import { errorsAbout, RestitchError, withDetails } from "../../errors.ts";
import { MAX_INDEX_BYTES } from "../../limits.ts";
import type { Entry } from "../../state/entry.ts";
import { cutShort } from "../../storage/bytes.ts";
import { whileOpen } from "../../storage/open-file.ts";
import type { Place } from "../../storage/place.ts";
import type { FileInfo } from "../../storage/storage.ts";
import { fitsIn, formatBox, formatShape, rowMajorStrides, sameShape, volume } from "../../tensor/box.ts";
import { ChunksInFiles, type PlacedChunk } from "../../tensor/chunks.ts";
import { tilesExactly } from "../../tensor/cover.ts";
import { selectionOf } from "../../tensor/deferred.ts";
import type { ByteSource, Source } from "../../tensor/source.ts";
import { type Piece, Tensor } from "../../tensor/tensor.ts";
import { missingRanks } from "../missing-ranks.ts";
import {
  type Chunk,
  type ChunkList,
  INDEX_FILE,
  type Index,
  type IndexEntry,
  type ItemPlace,
  readIndex,
} from "./index-file.ts";
import { ItemReader } from "./items.ts";
import { withOriginalKeys } from "./nesting.ts";

const RANK_INDEX_FILE = /^__(\d+)\.metadata$/;
const DATA_FILE = /^__(\d+)_\d+\.distcp$/;

type ObjectEntry = IndexEntry & { kind: "object" };
type TensorEntry = IndexEntry & { kind: "tensor" };
type ObjectValue = Pick<Entry, "value" | "damage">;

export interface DcpFolder {
  readonly entries: Entry[];
  readonly ranks: number | undefined;
}

export function isDcpIndexFile(name: string): boolean {
  return name === INDEX_FILE || RANK_INDEX_FILE.test(name);
}

export function isDcpDataFile(name: string): boolean {
  return name.endsWith(".distcp");
}

export function rankOfDataFile(path: string): number | undefined {
  const digits = DATA_FILE.exec(path.slice(path.lastIndexOf("/") + 1))?.[1];
  return digits === undefined ? undefined : Number(digits);
}

/** One name for all the data files of a rank. */
export function rankFilesOf(path: string): string {
  return path.replace(/(__\d+)_\d+\.distcp$/, "$1_*.distcp");
}

async function readDcpIndex(bytes: ByteSource): Promise<Index> {
  if (bytes.size > MAX_INDEX_BYTES)
    throw new RestitchError("unsupported", `the index is over ${MAX_INDEX_BYTES} bytes`, { file: bytes.name });
  return errorsAbout({ file: bytes.name }, () => readIndex(bytes));
}

/** Reads the index and the objects. Tensor items are not touched until a job needs them. */
export async function readDcp(
  folder: Place,
  listing: ReadonlyMap<string, FileInfo>,
  { check = true } = {},
): Promise<DcpFolder> {
  const names = listing.has(INDEX_FILE) ? [INDEX_FILE] : rankIndexFiles(folder, listing);
  const indexes = await mapConcurrently(names, async (name) =>
    readDcpIndex(await folder.child(name).open(listing.get(name))),
  );
  const described = indexes.length === 1 ? indexes[0].entries : unite(indexes, folder);

  const fileNames = new Set(indexes.flatMap(({ files }) => files));
  const files = new Map<string, ByteSource | undefined>();
  await mapConcurrently([...fileNames], async (name) => {
    const file = folder.child(name);
    const info = listing.get(name) ?? (await file.stat());
    files.set(name, info && (await file.open(info)));
  });

  const items = new Items(folder, files, check);
  const objects = await items.objects(described.filter((entry) => entry.kind === "object"));
  const entries = described.map((entry): Entry => {
    const { name, path = [name] } = entry;
    return {
      name,
      path,
      ...(entry.kind === "tensor" ? { value: items.tensor(entry) } : (objects.get(entry) as ObjectValue)),
    };
  });
  const lastRank = [...listing.keys()].reduce((last, name) => Math.max(last, rankOfDataFile(name) ?? -1), -1);
  return { entries: withOriginalKeys(entries, indexes[0].extras), ranks: lastRank < 0 ? undefined : lastRank + 1 };
}

/** A save without collectives leaves an index for each rank. */
function rankIndexFiles(folder: Place, listing: ReadonlyMap<string, FileInfo>): string[] {
  const ranks = [...listing.keys()]
    .flatMap((name) => (RANK_INDEX_FILE.exec(name) ?? DATA_FILE.exec(name))?.[1] ?? [])
    .map(Number);
  const names = [...new Set([0, ...ranks])].sort((a, b) => a - b).map((rank) => `__${rank}.metadata`);
  const missing = names.filter((name) => !listing.has(name));
  if (missing.length === 0) return names;
  const reason = `${missing.length === names.length ? INDEX_FILE : missing.join(", ")} is missing`;
  const hint = "The index is written last, so the save did not finish, or a copy left out hidden files";
  throw new RestitchError("damaged", reason, { file: folder.path, hint });
}

function unite(indexes: readonly Index[], folder: Place): IndexEntry[] {
  const listed = indexes.flatMap(({ entries }) => entries);
  return Array.from(groupBy(listed, ({ name }) => name).values(), (all) => {
    const [first] = all;
    const chunks = all.flatMap((entry) => {
      if (entry.kind === "object" && first.kind === "object") return [];
      if (
        entry.kind === "tensor" &&
        first.kind === "tensor" &&
        entry.dtype === first.dtype &&
        sameShape(entry.shape, first.shape)
      ) {
        return entry.chunks.slice();
      }
      throw new RestitchError("damaged", "the ranks' indexes disagree on what it is", {
        file: folder.path,
        tensor: first.name,
      });
    });
    return first.kind === "tensor" ? { ...first, chunks } : first;
  });
}

const isFilled = ({ size }: Chunk): boolean => volume(size) > 0;

function chunkFinder(chunks: ChunkList, rows: readonly number[] | undefined): (number: number) => PlacedChunk {
  return (number) => chunks.at(rows ? rows[number] : number) as PlacedChunk;
}

/** Turns the index's entries into values. A missing or short file damages only what lies in it. */
class Items {
  readonly #folder: Place;
  readonly #files: ReadonlyMap<string, ByteSource | undefined>;
  readonly #missing: RestitchError;
  readonly #plain: ItemReader;
  readonly #compressed: ItemReader;

  constructor(folder: Place, files: ReadonlyMap<string, ByteSource | undefined>, check: boolean) {
    this.#folder = folder;
    this.#files = files;
    const absent = [...files.keys()].filter((name) => !files.get(name));
    this.#missing = missingRanks(folder, absent, (name) => DATA_FILE.exec(name)?.[1]);
    this.#plain = new ItemReader({ check, compressed: false });
    this.#compressed = new ItemReader({ check, compressed: true });
  }

  /** A sound tensor's chunks are judged now, and become pieces if a job needs them. */
  tensor(entry: TensorEntry): Tensor {
    const { dtype, shape } = entry;
    const chunks = entry.chunks.slice();
    const filled = chunks.filter(isFilled);
    const files = filled.map((chunk) => (fitsIn(chunk, shape) ? this.#plainFile(chunk.place) : undefined));
    if (filled.length < 2 || files.includes(undefined) || !tilesExactly(shape, filled))
      return new Tensor(dtype, shape, this.#piecesOf(entry, filled));
    // Empty chunks have no piece. FSDP's come last, which leaves the others their numbers.
    const isFilledFirst = chunks[filled.length - 1] === filled.at(-1);
    const rows = isFilledFirst ? undefined : [...chunks.keys()].filter((row) => isFilled(chunks[row]));
    const stored = new ChunksInFiles(entry, files as ByteSource[], this.#plain, chunkFinder(entry.chunks, rows));
    return new Tensor(dtype, shape, [selectionOf(stored)]);
  }

  /** The item's file, if the item is all there and is not compressed. */
  #plainFile(place: ItemPlace | undefined): ByteSource | undefined {
    const bytes = place && !place.transforms?.length ? this.#files.get(place.file) : undefined;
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
      const bytes = this.#bytesAt(place, name);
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
      const bytes = this.#bytesAt(entry.place, entry.name);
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

  #bytesAt(place: ItemPlace | undefined, tensor: string): ByteSource | RestitchError {
    if (!place)
      return new RestitchError("damaged", "the index does not say where its data is", {
        file: this.#folder.path,
        tensor,
      });
    const bytes = this.#files.get(place.file);
    if (!bytes) return withDetails(this.#missing, { tensor }) as RestitchError;
    const end = place.position + place.length;
    return end > bytes.size ? cutShort(bytes.name, end, bytes.size, tensor) : bytes;
  }

  #readerFor({ transforms = [] }: ItemPlace, tensor: string): ItemReader {
    if (transforms.length === 0) return this.#plain;
    if (transforms.length === 1 && transforms[0] === "stream.zstd/1") return this.#compressed;
    const reason = `it is stored through ${transforms.join(" and ")}, and only zstd is known`;
    throw new RestitchError("unsupported", reason, { file: this.#folder.path, tensor });
  }
}
