// The files of a checkpoint, each on its own. They hold more than the logical view shows: per-rank state, replicas, configs.
import { mapConcurrently } from "../concurrency.ts";
import { RestitchError } from "../errors.ts";
import { INDEX_FILE } from "../formats/dcp/index-file.ts";
import { extraStateFile, extraStateRanks } from "../formats/extra-state.ts";
import { openSnapshot } from "../formats/open.ts";
import { isModelFile } from "../models/model-files.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { readRange } from "../storage/bytes.ts";
import { isJsonObject, parseJsonObject } from "../storage/json.ts";
import { Place, readText } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import { examples, type Findings, isDamage } from "./findings.ts";
import { fileOf } from "./pieces.ts";

const STATE_FILE = /\.(pt|pth|safetensors)$|(^|\/)(pytorch_model[^/]*|adapter_model|training_args)\.bin$/;
/** Larger ones are vocabularies, which take many times their size to parse. */
const MAX_JSON_BYTES = 2 ** 22;
const MAX_RANKS = 2 ** 17;

export function usedFiles({ entries }: Snapshot): Set<string> {
  const files = new Set<string>();
  for (const { value } of entries.filter(isTensorEntry)) {
    for (const piece of value.pieces) files.add(fileOf(piece)?.name ?? "");
  }
  return files;
}

/** The paths of the files with tensors or objects that lie directly in these folders. */
export async function stateFilesIn(folders: readonly Place[]): Promise<string[]> {
  const lists = await mapConcurrently(folders, async (folder) =>
    [...(await folder.list())]
      .filter(([name, { kind }]) => kind === "file" && STATE_FILE.test(name) && !name.startsWith("."))
      .map(([name]) => folder.child(name).path),
  );
  return lists.flat();
}

export function sideStateFiles({ sideFiles }: Snapshot): string[] {
  return Array.from(sideFiles.values(), ({ name }) => name).filter((name) => STATE_FILE.test(name));
}

/** The files of a checkpoint folder that may hold more than its logical view. */
export async function companionFiles(snapshot: Snapshot, folder: Place): Promise<string[]> {
  const sideFiles = sideStateFiles(snapshot);
  // A model's folder may hold the same weights in formats that were never downloaded whole.
  if (snapshot.format === "hf") return sideFiles;
  const inside = [...usedFiles(snapshot)].filter((name) => name.startsWith(`${folder.path}/`));
  const paths = new Set([folder.path, ...inside.map((name) => name.slice(0, name.lastIndexOf("/")))]);
  return [
    ...new Set([...sideFiles, ...(await stateFilesIn(Array.from(paths, (path) => new Place(folder.storage, path))))]),
  ];
}

export async function openFiles(files: readonly string[], storage: Storage, findings: Findings): Promise<Snapshot[]> {
  const opened = await mapConcurrently(files, (file) =>
    openSnapshot(new Place(storage, file), { raw: true }).catch((error) => {
      if (isDamage(error) || !(error instanceof RestitchError) || error.code === "io") findings.catch(error);
      else findings.unchecked.add(`${file}: ${error.reason}`);
    }),
  );
  return opened.filter((snapshot) => snapshot !== undefined);
}

export async function checkExtraState(snapshot: Snapshot, folder: Place, findings: Findings): Promise<void> {
  const present = new Set(extraStateRanks(snapshot.sideFiles.keys()));
  if (present.size === 0) return;
  const writers = Array.from(usedFiles(snapshot), (name) => Number(/__(\d+)_\d+\.distcp$/.exec(name)?.[1] ?? 0));
  const ranks = [...present, ...((await isFromTorch(folder)) ? writers : [])];
  const last = ranks.reduce((most, rank) => Math.max(most, rank));
  for (let rank = 0; rank <= Math.min(last, MAX_RANKS); rank++) {
    if (present.has(rank)) continue;
    findings.add({ kind: "unreadable", reason: "the file is missing", file: folder.child(extraStateFile(rank)).path });
  }
}

/** `convert` cuts tensors for more ranks and cannot invent state for them. Its index is pickled with protocol 2; torch's is not. */
async function isFromTorch(folder: Place): Promise<boolean> {
  const index = folder.child(INDEX_FILE);
  return !(await index.stat()) || (await readRange(await index.open(), 0, 2))[1] > 2;
}

export async function checkConfigs({ sideFiles }: Snapshot, findings: Findings): Promise<void> {
  const unverified: string[] = [];
  for (const [name, bytes] of sideFiles) {
    if (!STATE_FILE.test(name)) unverified.push(name);
    if (!isModelFile(name) || !name.endsWith(".json") || bytes.size > MAX_JSON_BYTES) continue;
    await readText(bytes)
      .then((text) => parseJsonObject(text, bytes.name))
      .catch((error) => findings.catch(error));
  }
  if (unverified.length > 0) findings.unchecked.add(`side files have no checksums (${examples(unverified)})`);
}

/** A reader stops at the first shard that is missing; this finds them all. */
export async function checkShardIndexes(folder: Place, findings: Findings): Promise<void> {
  const listing = await folder.list();
  for (const index of [...listing.keys()].filter((name) => name.endsWith(".index.json"))) {
    const { weight_map: weightMap } = parseJsonObject(await folder.child(index).readText(), folder.child(index).path);
    for (const [tensor, shard] of Object.entries(isJsonObject(weightMap) ? weightMap : {})) {
      const file = folder.child(String(shard));
      if (listing.has(String(shard)) || (await file.stat())) continue;
      findings.add({
        kind: "unreadable",
        reason: "the index names this file, and it is missing",
        file: file.path,
        tensor,
      });
    }
  }
}
