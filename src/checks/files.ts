// The files of a checkpoint, each on its own. They hold more than the logical view shows: per-rank state, replicas, configs.

import { examples } from "../collections.ts";
import { mapConcurrently } from "../concurrency.ts";
import { RestitchError } from "../errors.ts";
import { isFromTorch } from "../formats/dcp/index-file.ts";
import { rankOfDataFile } from "../formats/dcp/read.ts";
import { EXTRA_STATE_FOLDER, extraStateFile, extraStateRanks, readRankCount } from "../formats/extra-state.ts";
import { isModelFile } from "../models/model-files.ts";
import { isTensorEntry } from "../state/entry.ts";
import { withSideFiles } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { isJsonObject, readJsonObject } from "../storage/json.ts";
import { Place } from "../storage/place.ts";
import type { ByteSource } from "../tensor/source.ts";
import { filesOf } from "../tensor/tensor.ts";
import type { StoredView, Subject } from "./check.ts";
import { Findings } from "./findings.ts";
import { openOrExplain } from "./opening.ts";

const STATE_FILE = /\.(pt|pth|safetensors)$|(^|\/)(pytorch_model[^/]*|adapter_model|training_args)\.bin$/;
/** Larger ones are vocabularies, which take many times their size to parse. */
const MAX_JSON_BYTES = 2 ** 22;
const MAX_RANKS = 2 ** 17;

export function isRankFile(path: string): boolean {
  return /rank/.test(path.split("/").slice(-2).join());
}

export function usedFiles({ entries }: Snapshot): Set<string> {
  const files = new Set<ByteSource>();
  for (const { value } of entries.filter(isTensorEntry)) for (const file of filesOf(value)) files.add(file);
  return new Set(Array.from(files, ({ name }) => name).filter(Boolean));
}

/** A job that takes only some of a checkpoint, such as its weights, is not stopped by damage to a rank's own state. */
function needsRankState({ snapshot, wanted = snapshot.entries }: Omit<Subject, "views">): boolean {
  return wanted.length === snapshot.entries.length;
}

/** Adds the ranks' extra state to the side files, where the format's reader does not know of it. */
export async function withExtraState(snapshot: Snapshot, folder: Place): Promise<Snapshot> {
  if (extraStateRanks(snapshot.sideFiles.keys()).length > 0 || !(await folder.isFolder())) return snapshot;
  return withSideFiles(snapshot, folder, await folder.list(), () => false, [EXTRA_STATE_FOLDER]);
}

/** Opens the side files, or for a job only the ranks' own. To find every checksum, it opens all files and the stored keys. */
export async function openViews(subject: Omit<Subject, "views">, findings: Findings): Promise<StoredView[]> {
  const { snapshot, place, cost, wanted } = subject;
  if (cost === "index") return [];
  const readsAll = cost === "all-data";
  const sideFiles = Array.from(snapshot.sideFiles.values(), ({ name }) => name).filter(
    (name) => STATE_FILE.test(name) && (!wanted || isRankFile(name)),
  );
  const paths = new Set([...sideFiles, ...(readsAll ? await companionFiles(snapshot, place) : [])]);
  const damage = needsRankState(subject) ? findings : new Findings(place.path);
  const views = await mapConcurrently([...paths], (path) => openView(new Place(place.storage, path), damage));
  const stored = readsAll ? await snapshot.evidence?.readStored?.().catch((error) => findings.catch(error)) : undefined;
  return [...(stored ? [{ origin: snapshot.origin, entries: stored }] : []), ...views.flat()];
}

async function openView(file: Place, findings: Findings): Promise<StoredView[]> {
  try {
    const opened = await openOrExplain(file, { raw: true });
    if (!(opened instanceof RestitchError)) return [opened];
    if (!findings.has(opened)) findings.addError("unreadable", opened);
  } catch (error) {
    if (!(error instanceof RestitchError) || error.code === "io" || error.code === "not-found") findings.catch(error);
    else findings.unchecked.add(`${file.path}: ${error.reason}`);
  }
  return [];
}

/** The files with tensors or objects in the folders that a checkpoint's data lies in. */
async function companionFiles(snapshot: Snapshot, folder: Place): Promise<string[]> {
  // The other forms of a model's weights may never have been downloaded in full.
  if (snapshot.evidence?.otherCopies || !(await folder.isFolder())) return [];
  const inside = [...usedFiles(snapshot)].filter((name) => name.startsWith(`${folder.path}/`));
  const paths = new Set([folder.path, ...inside.map((name) => name.slice(0, name.lastIndexOf("/")))]);
  const lists = await mapConcurrently([...paths], async (path) => {
    const each = new Place(folder.storage, path);
    return [...(await each.list())]
      .filter(([name, { kind }]) => kind === "file" && STATE_FILE.test(name) && !name.startsWith("."))
      .map(([name]) => each.child(name).path);
  });
  return lists.flat();
}

export async function checkExtraState(subject: Subject, findings: Findings): Promise<void> {
  const { snapshot, place } = subject;
  const present = new Set(extraStateRanks(snapshot.sideFiles.keys()));
  if (present.size === 0 || !needsRankState(subject)) return;
  const [first] = present;
  const recorded = await readRankCount(snapshot.sideFiles.get(extraStateFile(first)) as ByteSource);
  const ranks = [...present, ...(recorded === undefined ? await writingRanks(snapshot, place) : [recorded - 1])];
  const last = ranks.reduce((most, rank) => Math.max(most, rank));
  for (let rank = 0; rank <= Math.min(last, MAX_RANKS); rank++) {
    if (present.has(rank)) continue;
    findings.add({ kind: "unreadable", reason: "the file is missing", file: place.child(extraStateFile(rank)).path });
  }
}

/** The ranks of a job that saved with torch. `convert` cuts tensors for more ranks, and cannot invent state for them. */
async function writingRanks(snapshot: Snapshot, folder: Place): Promise<number[]> {
  const index = snapshot.evidence?.index;
  if (index !== undefined && !(await isFromTorch(await folder.child(index).open()))) return [];
  return Array.from(usedFiles(snapshot), (file) => rankOfDataFile(file) ?? 0);
}

export async function checkConfigs({ snapshot: { sideFiles } }: Subject, findings: Findings): Promise<void> {
  const unverified: string[] = [];
  for (const [name, bytes] of sideFiles) {
    if (!STATE_FILE.test(name)) unverified.push(name);
    const isNeeded = isModelFile(name) || name === "trainer_state.json";
    if (!isNeeded || !name.endsWith(".json") || bytes.size > MAX_JSON_BYTES) continue;
    await readJsonObject(bytes).catch((error) => findings.catch(error));
  }
  if (unverified.length > 0) findings.unchecked.add(`side files have no checksums (${examples(unverified)})`);
}

/** A reader stops at the first shard that is missing; this finds them all. */
export async function checkShardIndexes(folder: Place, findings: Findings): Promise<void> {
  const listing = await folder.list();
  for (const index of [...listing.keys()].filter((name) => name.endsWith(".index.json"))) {
    const { weight_map: weightMap } = await readJsonObject(folder.child(index));
    for (const [tensor, shard] of Object.entries(isJsonObject(weightMap) ? weightMap : {})) {
      const file = folder.child(String(shard));
      if (listing.has(String(shard)) || (await file.stat())) continue;
      const reason = "the index names this file, and it is missing";
      findings.add({ kind: "unreadable", reason, file: file.path, tensor });
    }
  }
}
