// Finds each item's files, by `metadata.pkl` or by their names, and reads them as one nested state.

import { getOrInsert, groupBy } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { float, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { MAX_RANKS } from "../../limits.ts";
import { type Entry, entryAt, nameOf } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import { isJsonObject, parseJsonObject } from "../../storage/json.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { isShard, leastWorldSize } from "../fsdp/shards.ts";
import { missingRanks } from "../missing-ranks.ts";
import { readSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { readSafetensors } from "../safetensors/read.ts";
import { ITEM_FILE, METADATA_FILE } from "./files.ts";
import { areCopies, joinLeaf, type Leaf } from "./join.ts";
import { type Encoding, type Item, type ItemFile, readMetadata } from "./metadata.ts";

/** Nothing, if the numbers in the files' names may as well count epochs as ranks. */
export async function readItems(source: ListedFolder): Promise<Snapshot | undefined> {
  const { folder, listing } = source;
  const metadata = listing.has(METADATA_FILE) ? await readMetadata(folder) : undefined;
  const listed = metadata?.items ?? new Map<string, Item>();
  const listedFiles = [...listed.values()].flatMap(({ files }) => files);
  const named = itemsByName(source, new Set(listedFiles.map(({ name }) => name)), metadata?.ranks ?? MAX_RANKS);
  for (const item of listed.keys()) named.delete(item);

  const bare = [...named.values()].find(({ files }) => files[0].encoding === "safetensors");
  if (bare && metadata?.ranks !== 1) {
    if (!metadata && bare.files[1]?.rank !== 1) return undefined;
    const reason = `files such as ${bare.files[0].name} may be the shards of torch-checkpointing's ranks, and no ${METADATA_FILE} places them`;
    throw new RestitchError("unsupported", reason, { hint: "Save with a resharder for that item" });
  }
  const absent = await mapConcurrently(listedFiles, async (file) =>
    listing.has(file.name) || (await folder.child(file.name).stat()) ? [] : [file],
  );
  assertNoneAbsent(source, absent.flat());

  const items = [...listed, ...named];
  const leaves = (await mapConcurrently(items, ([name, item]) => readLeaves(source, name, item))).flat();
  const ranks = metadata?.ranks ?? countRanks(named, leaves);
  if (ranks === undefined) return undefined;
  assertNoneAbsent(source, absentFiles(named, ranks));

  const rawFiles = listedFiles.filter(({ encoding }) => encoding === "raw").map(({ name }) => name);
  const own = new Set([METADATA_FILE, ...items.flatMap(([, { files }]) => files.map(({ name }) => name))]);
  const sideFiles = await openSideFiles(folder, listing, (name) => !own.has(name) && !name.startsWith("."));
  for (const name of rawFiles) sideFiles.set(name, await folder.child(name).openAsIs());
  const entries = leaves.flatMap((leaf) => errorsAbout({ tensor: nameOf(leaf.path) }, () => joinLeaf(leaf)));
  return { format: "torch-checkpointing", origin: folder.path, entries, ranks, sideFiles };
}

function itemsByName({ listing }: ListedFolder, taken: ReadonlySet<string>, ranks: number): Map<string, Item> {
  const files = [...listing].flatMap(([name, { kind }]) => {
    const [, item, rank, encoding] = ITEM_FILE.exec(name) ?? [];
    const isItem = kind === "file" && Number(rank) < ranks && !taken.has(name) && !name.startsWith(".");
    return isItem ? { item, name, rank: Number(rank), encoding: encoding as Encoding } : [];
  });
  files.sort((a, b) => a.rank - b.rank);
  const byItem = groupBy(files, ({ item }) => item);
  return new Map(Array.from(byItem, ([item, own]) => [item, { files: own }]));
}

/** Sharded tensors show that the files are ranks'. So do weights that are the same in every file. */
function countRanks(items: ReadonlyMap<string, Item>, leaves: readonly Leaf[]): number | undefined {
  const found = [...items.values()].reduce((most, { files }) => Math.max(most, files[files.length - 1].rank + 1), 0);
  const shards = leaves.map(({ values }) => [...values.values()][0]).filter(isShard);
  const least = shards.reduce((most: number, shard) => Math.max(most, leastWorldSize(shard)), found);
  if (shards.length > 0) return Math.min(MAX_RANKS, least);
  const matrices = leaves
    .map(({ values }) => [...values.values()])
    .filter(([first]) => first instanceof Tensor && first.shape.length > 1 && first.count > 0);
  return matrices.length > 0 && matrices.every((all) => all.length === found && areCopies(all)) ? found : undefined;
}

function absentFiles(items: ReadonlyMap<string, Item>, ranks: number): ItemFile[] {
  return [...items].flatMap(([item, { files }]) => {
    const [{ encoding }] = files;
    const present = new Set(files.map(({ rank }) => rank));
    return Array.from({ length: ranks }, (_, rank) => rank)
      .filter((rank) => !present.has(rank))
      .map((rank) => ({ rank, name: `${item}_${rank}.${encoding}`, encoding }));
  });
}

function assertNoneAbsent({ folder }: ListedFolder, absent: readonly ItemFile[]): void {
  const ranks = new Map(absent.map(({ name, rank }) => [name, String(rank)]));
  if (ranks.size > 0) throw missingRanks(folder, [...ranks.keys()], (name) => ranks.get(name));
}

async function readLeaves(source: ListedFolder, item: string, { files, tensors }: Item): Promise<Leaf[]> {
  const contents = await mapConcurrently(files, (file) => readFile(source, file, tensors));
  const leaves = new Map<string, Leaf>();
  for (const [index, entries] of contents.entries()) {
    for (const { name, path, value } of entries) {
      const make = (): Leaf => ({ path: [item, ...path], values: new Map(), record: tensors?.get(name) });
      // `{"a.b": x, "a": {"b": y}}` has one name twice, so the key keeps the steps apart.
      const key = path.map((step) => nameOf([step])).join("\0");
      getOrInsert(leaves, key, make).values.set(files[index].rank, value);
    }
  }
  const found = new Set([...leaves.values()].map(({ record }) => record));
  const lost = [...(tensors?.values() ?? [])].find((record) => !found.has(record));
  if (!lost || files.some(({ encoding }) => encoding !== "safetensors")) return [...leaves.values()];
  throw new RestitchError("damaged", `${METADATA_FILE} lists it, and no file holds it`, {
    tensor: nameOf([item, ...lost.path]),
  });
}

async function readFile(
  source: ListedFolder,
  { name, encoding }: ItemFile,
  tensors: Item["tensors"],
): Promise<Entry[]> {
  const file = source.folder.child(name);
  if (encoding === "raw") return [];
  if (encoding === "pt") return flatten(await readSaved(source, name));
  if (encoding === "json") {
    // An item may be any JSON value, such as a bare step.
    return flatten(fromJson(parseJsonObject(`{"item":${await file.readText()}}`, file.path).item));
  }
  const image = await readSafetensors(await file.open(source.listing.get(name)), 0, { check: source.options.check });
  return Array.from(image.tensors, ([key, tensor]) => {
    const record = tensors?.get(key);
    if (record || !tensors) return entryAt(record?.path ?? [key], tensor);
    throw new RestitchError("damaged", `${METADATA_FILE} does not place it`, { file: file.path, tensor: key });
  });
}

function fromJson(value: unknown): PyValue {
  if (Array.isArray(value)) return value.map(fromJson);
  if (isJsonObject(value)) return new Map(Object.entries(value).map(([key, child]) => [key, fromJson(child)]));
  return typeof value === "number" && !Number.isSafeInteger(value) ? float(value) : (value as PyValue);
}
