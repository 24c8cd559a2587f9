// A folder of per-rank files, which has no index: `model_*`, `optim_*` and `extra_state_*` for each rank.

import { entriesOf, lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { type Entry, entryAt } from "../../state/entry.ts";
import { optimizerEntries, weightEntry } from "../../state/resumable.ts";
import { openSideFiles, sideFilesIn } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { areEqualObjects, rankFileNames, readAllSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { RANK_FILE } from "./files.ts";
import { joinSlots, nameOptimizer } from "./optimizer.ts";
import { type Joined, joinShards } from "./shards.ts";

const MODEL_FOLDER = "huggingface";

export async function readPerRank(source: ListedFolder): Promise<Snapshot> {
  const { folder, listing, options } = source;
  const found = [...listing.keys()].map((name) => RANK_FILE.exec(name)).filter((match) => match !== null);
  const sizes = [...new Set(found.map((match) => Number(match[2])))];
  if (sizes.length > 1) {
    const hint = "Move the files of one save to a folder of their own";
    throw new RestitchError("invalid", `it mixes the saves of ${sizes.join(" and ")} ranks`, { hint });
  }
  const [ranks] = sizes;
  const readPart = (part: string): Promise<PyValue[]> => {
    const names = rankFileNames(source, ranks, (rank) => `${part}_world_size_${ranks}_rank_${rank}.pt`);
    return readAllSaved(source, names);
  };
  const has = (part: string): boolean => found.some((match) => match[1] === part);
  const wants = (part: string): boolean => !options.weightsOnly && has(part);

  const { weights, entries } = joinModel(await readPart("model"));
  let optimizer: Snapshot["optimizer"];
  if (wants("optim") && options.raw) entries.push(...storedOptimizer(await readPart("optim"), weights));
  else if (wants("optim")) {
    const { states, settings } = await nameOptimizer(await readPart("optim"), weights);
    for (const entry of optimizerEntries(states, settings)) entries.push(entry);
    optimizer = settings;
  } else if (options.needsTrained && has("optim")) {
    for (const entry of await trainedState(await readPart("optim"), weights)) entries.push(entry);
  }
  if (wants("extra_state")) entries.push(...sharedExtraState(await readPart("extra_state")));

  return { format: "fsdp", origin: folder.path, entries, optimizer, ranks, sideFiles: await sideFilesOf(source) };
}

function joinModel(files: readonly PyValue[]): { weights: Map<string, Joined>; entries: Entry[] } {
  const states = files.map((file, rank) => {
    const state = entriesOf(file);
    if (!state) throw new RestitchError("damaged", `the model file of rank ${rank} holds no state dict`);
    return state;
  });
  const weights = new Map<string, Joined>();
  const entries: Entry[] = [];
  for (const key of new Set(states.flatMap((state) => [...state.keys()]))) {
    const name = String(key);
    const values = states.map((state) => state.get(key));
    const joined = errorsAbout({ tensor: name }, () => joinShards(values));
    if (joined) weights.set(name, joined);
    entries.push(weightEntry(name, joined?.tensor ?? values.find((value) => value !== undefined) ?? null));
  }
  return { weights, entries };
}

/** State that cannot be named still shows, by its size, how much was trained. */
async function trainedState(files: readonly PyValue[], weights: ReadonlyMap<string, Joined>): Promise<Entry[]> {
  try {
    const { states, settings } = await nameOptimizer(files, weights);
    return optimizerEntries(states, settings);
  } catch (error) {
    if (!(error instanceof RestitchError && error.code === "unsupported")) throw error;
    return storedOptimizer(files, weights);
  }
}

function storedOptimizer(files: readonly PyValue[], weights: ReadonlyMap<string, Joined>): Entry[] {
  const states = joinSlots(files, weights).flatMap(({ key, state }) =>
    Array.from(state, ([field, value]) => entryAt(["optim", "state", { key }, field], value)),
  );
  return [...states, ...flatten(lookup(files[0], "param_groups") ?? null, ["optim", "param_groups"])];
}

/** What all ranks agree on, such as the scheduler. The rest has no single value, and travels in the files themselves. */
function sharedExtraState(files: readonly PyValue[]): Entry[] {
  const isShared = (key: PyValue): boolean => areEqualObjects(files.map((file) => entriesOf(file)?.get(key) ?? null));
  const shared = [...(entriesOf(files[0]) ?? [])].filter(([key]) => isShared(key));
  return shared.length === 0
    ? []
    : flatten(new Map(shared), ["extra_state"]).map((entry) => ({ ...entry, role: { kind: "other" } }));
}

async function sideFilesOf({ folder, listing }: ListedFolder): Promise<Map<string, ByteSource>> {
  const isKept = (name: string): boolean =>
    isModelFile(name) || /^(extra_state_world_size_|lora_train_meta\.json$)/.test(name);
  const beside = await openSideFiles(folder, listing, isKept);
  return new Map([...beside, ...(await sideFilesIn(folder.child(MODEL_FOLDER), isModelFile))]);
}
