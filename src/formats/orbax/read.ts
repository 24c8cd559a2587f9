// A folder is one tree, or a step with a folder for each of its items.
import { RestitchError } from "../../errors.ts";
import { assertDistinctNames } from "../../state/entry.ts";
import { openSideFile, openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { filesUnder } from "../../storage/walk.ts";
import type { ByteSource } from "../../tensor/source.ts";
import type { Listing } from "../reader.ts";
import * as files from "./files.ts";
import { readJsonItem } from "./json-item.ts";
import { withFlaxRoles } from "./roles.ts";
import { type Item, readJson, readTree } from "./tree.ts";

const TREE_HANDLER = /(Standard|PyTree)(Checkpoint)?Handler$/;
const JSON_HANDLER = /Json(Checkpoint)?Handler$/;

const isKind = (handler: unknown, kind: RegExp): boolean => typeof handler === "string" && kind.test(handler);

export async function readOrbax(folder: Place, listing: Listing): Promise<Snapshot> {
  const step = listing.has(files.STEP_FILE) ? await readJson(folder.child(files.STEP_FILE)) : {};
  assertCommitted(folder, listing, step);
  const sideFiles = await openSideFiles(folder, listing, (name) => !files.isBookkeeping(name) && !name.startsWith("."));
  const isOneTree = holdsTree(listing, step.item_handlers);
  const items = isOneTree ? [await readItem(folder, listing, [])] : await readItems(folder, listing, step, sideFiles);
  const entries = items.flatMap((item) => item.entries);
  const losses = items.flatMap((item) => item.losses ?? []);
  if (entries.length + losses.length === 0)
    throw new RestitchError("not-found", "the Orbax checkpoint has no tree and no JSON item", { file: folder.path });
  assertDistinctNames(entries, folder.path);
  const notes = [step.custom_metadata, ...items.map((item) => item.customMetadata)]
    .filter(isJsonObject)
    .flatMap((custom) => Object.entries(custom));
  return {
    format: "orbax",
    origin: folder.path,
    transposedLinear: true,
    entries: withFlaxRoles(entries, isOneTree ? 0 : 1),
    sideFiles,
    notes: new Map(notes.map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)])),
    losses,
    warnings: [...losses, ...items.flatMap((item) => item.warnings ?? [])],
  };
}

/** On a file system Orbax commits by renaming. In an object store it only adds a marker and a commit time. */
function assertCommitted(folder: Place, listing: Listing, step: JsonObject): void {
  const isTemporary = [folder, folder.parent].some(({ name }) => files.UNFINISHED.test(name));
  if (!isTemporary && (step.commit_timestamp_nsecs !== null || listing.has(files.COMMIT_FILE))) return;
  throw new RestitchError("damaged", "Orbax has not committed it: its save is running, or did not finish", {
    file: folder.path,
  });
}

function holdsTree(listing: Listing, handler: unknown): boolean {
  if (listing.has(files.TREE_FILE) || listing.has(files.MANIFEST_FILE)) return true;
  return isKind(handler, TREE_HANDLER);
}

function readItem(folder: Place, listing: Listing, above: readonly string[]): Promise<Item> {
  if (listing.has(files.TREE_FILE) || !listing.has(files.AGGREGATE_FILE)) return readTree(folder, above);
  throw new RestitchError("unsupported", `it has no ${files.TREE_FILE}, as from the first releases of Orbax`, {
    file: folder.path,
    hint: "Restore it with Orbax, and save it again",
  });
}

/** An item of any other kind, such as a data loader's state, is added to `sideFiles`. */
async function readItems(
  step: Place,
  listing: Listing,
  { item_handlers: listed }: JsonObject,
  sideFiles: Map<string, ByteSource>,
): Promise<Item[]> {
  const handlers = isJsonObject(listed) ? listed : {};
  const missing = Object.keys(handlers).find((name) => listing.get(name)?.kind !== "folder");
  if (missing !== undefined)
    throw new RestitchError("damaged", `the item ${JSON.stringify(missing)} is missing`, { file: step.path });
  const items: Item[] = [];
  for (const [name, { kind }] of listing) {
    if (kind !== "folder" || name.startsWith(".") || files.UNFINISHED.test(name)) continue;
    const folder = step.child(name);
    const inner = await folder.list();
    const content = [...inner.keys()].filter((file) => file !== files.COMMIT_FILE);
    if (holdsTree(inner, handlers[name])) items.push(await readItem(folder, inner, [name]));
    else if (content.length === 1 && files.JSON_ITEM_FILE.test(content[0]))
      items.push({ entries: await readJsonItem(folder.child(content[0]), name) });
    else if (content.length === 0 && isKind(handlers[name], JSON_HANDLER))
      throw new RestitchError("damaged", "the item's JSON file is missing", { file: folder.path });
    else {
      for (const [path, info] of await filesUnder(folder, (file) => file === files.COMMIT_FILE))
        sideFiles.set(`${name}/${path}`, await openSideFile(folder.child(path), info));
    }
  }
  return items;
}
