import { groupBy } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { MAX_INDEX_BYTES } from "../../limits.ts";
import type { Entry } from "../../state/entry.ts";
import type { Place } from "../../storage/place.ts";
import type { FileInfo } from "../../storage/storage.ts";
import { sameShape } from "../../tensor/box.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { missingRanks } from "../missing-ranks.ts";
import { INDEX_FILE, type Index, type IndexEntry, readIndex } from "./index-file.ts";
import { withOriginalKeys } from "./nesting.ts";
import { Items, type ObjectValue } from "./values.ts";

const RANK_INDEX_FILE = /^__(\d+)\.metadata$/;
const DATA_FILE = /^__(\d+)_\d+\.distcp$/;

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

  const absent = [...files.keys()].filter((name) => !files.get(name));
  const missing = missingRanks(folder, absent, (name) => DATA_FILE.exec(name)?.[1]);
  const items = new Items(folder, files, missing, check);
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
