// Opens a checkpoint whose files are spread over the ranks' own disks. Only indexes are copied between ranks.
import { crc32 } from "node:zlib";
import { isDamage } from "../../checks/findings.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { RestitchError } from "../../errors.ts";
import { openSnapshot } from "../../formats/open.ts";
import { type Iteration, TRACKER_FILE } from "../../formats/run-folder.ts";
import { readRunFolder } from "../../formats/run-steps.ts";
import { leavesChoice, withWarnings } from "../../runs/choose-step.ts";
import { judgeForLoad, withOptimizerFault } from "../../runs/find-step.ts";
import { assertOneLayout } from "../../runs/steps.ts";
import { isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { memoryBytes, readAll } from "../../storage/bytes.ts";
import { Place } from "../../storage/place.ts";
import type { FileInfo, Storage } from "../../storage/storage.ts";
import { agreeOnRoot, disagreements } from "../root.ts";
import { isReadable } from "./sources.ts";

const isIndex = (name: string): boolean =>
  name === TRACKER_FILE || /\.metadata$|\.index\.json$|^config\.json$/.test(name);

/** This rank's view, in which what lies in other ranks' files is damaged. It throws only if no rank has a view. */
export async function openVisible(
  group: ProcessGroup,
  place: Place,
  { iteration: chosen, judge = false }: { iteration?: Iteration; judge?: boolean } = {},
): Promise<Snapshot | undefined> {
  let folder = await withAllIndexes(group, place);
  const untracked = chosen === undefined ? await stepsToChooseFrom(group, folder) : undefined;
  if (untracked) return openNewestComplete(group, place, untracked);
  const step = await group.collectively("finding the checkpoint", async () => {
    const { listing, steps, tracker } = await readRunFolder(folder);
    const iteration = chosen ?? (listing.has(TRACKER_FILE) ? await tracker?.read() : undefined);
    if (iteration === undefined) return undefined;
    const name = steps.get(iteration);
    if (name === undefined)
      throw new RestitchError("not-found", `no rank sees iteration ${iteration}`, { file: place.path });
    return { iteration, name };
  });
  if (step) folder = await withAllIndexes(group, place.child(step.name));

  let failure: unknown;
  const snapshot = await openSnapshot(folder).catch((error): undefined => {
    failure = error;
  });
  const opened = await group.allGather(snapshot !== undefined);
  await group.collectively("opening the checkpoint", () => {
    const isAbsence = failure instanceof RestitchError && ["not-found", "damaged"].includes(failure.code);
    if (failure && !(isAbsence && opened.includes(true))) throw failure;
  });
  const fault = judge ? await judgeIfSeen(group, folder, snapshot) : undefined;
  return snapshot && { ...withOptimizerFault(snapshot, fault), iteration: step?.iteration ?? snapshot.iteration };
}

/** Newest first, if no rank sees a tracker or a model beside them. */
async function stepsToChooseFrom(group: ProcessGroup, folder: Place): Promise<Iteration[] | undefined> {
  const run = await group.collectively("finding the checkpoint", () => readRunFolder(folder));
  if (!(await group.allGather(leavesChoice(run))).every(Boolean)) return undefined;
  await group.collectively("finding the checkpoint", () => assertOneLayout(run));
  return group.broadcast([...run.steps.keys()].reverse());
}

/** If none is complete, it throws what is wrong with the newest. */
async function openNewestComplete(
  group: ProcessGroup,
  place: Place,
  iterations: readonly Iteration[],
): Promise<Snapshot | undefined> {
  const faults: RestitchError[] = [];
  for (const iteration of iterations) {
    try {
      const snapshot = await openVisible(group, place, { iteration, judge: true });
      const warnings = faults.map(
        ({ message }, at) => `iteration ${iteration} was taken, since ${iterations[at]} is not complete: ${message}`,
      );
      return snapshot && withWarnings(snapshot, warnings);
    } catch (error) {
      if (!isDamage(error)) throw error;
      faults.push(error);
    }
  }
  throw faults[0];
}

/** Only a rank that sees every file can judge the step as `latest` does. The first such rank does. */
async function judgeIfSeen(
  group: ProcessGroup,
  folder: Place,
  snapshot: Snapshot | undefined,
): Promise<RestitchError | undefined> {
  const seesData = snapshot?.entries.every((it) => !it.damage && (!isTensorEntry(it) || isReadable(it.value)));
  const own = { seesData, sideFiles: [...(snapshot?.sideFiles.keys() ?? [])] };
  const judge = await agreeOnRoot(group, "opening the checkpoint", own, (all) => {
    const { size } = new Set(all.flatMap(({ sideFiles }) => sideFiles));
    return all.findIndex(({ seesData, sideFiles }) => seesData && sideFiles.length === size);
  });
  return group.collectively("checking the checkpoint", () =>
    snapshot && group.rank === judge ? judgeForLoad(folder, snapshot) : undefined,
  );
}

/** `folder`, as if it also held the index files and the folder names that any other rank sees in its own. */
async function withAllIndexes(group: ProcessGroup, folder: Place): Promise<Place> {
  const own = await group.collectively("listing the checkpoint", async () => {
    const found = new Map<string, Uint8Array | undefined>();
    for (const [name, info] of await folder.listIfFolder()) {
      if (info.kind === "folder") found.set(name, undefined);
      else if (isIndex(name)) found.set(name, await readAll(await folder.child(name).open(info)));
    }
    return found;
  });
  const seen = await group.allGather(Array.from(own, ([name, bytes]) => [name, bytes && crc32(bytes)] as const));
  for (const [file, ranks] of disagreements(seen)) {
    const hint = "Their folders may hold different saves";
    throw new RestitchError("damaged", `it differs between ${ranks}`, { file, hint });
  }
  const holders = new Map(seen.flatMap((names, rank) => names.map(([name, crc]) => [name, { rank, crc }])));
  const added = new Map<string, Uint8Array | undefined>();
  for (const [name, { rank, crc }] of holders) {
    const bytes = crc === undefined ? undefined : await group.broadcast(own.get(name), rank);
    if (!own.has(name)) added.set(name, bytes);
  }
  return added.size === 0 ? folder : new Place(overlay(folder, added), folder.path);
}

/** For reading only. An added name with no bytes is an empty folder. */
function overlay(folder: Place, added: ReadonlyMap<string, Uint8Array | undefined>): Storage {
  const { storage } = folder;
  const byPath = new Map(Array.from(added, ([name, bytes]) => [folder.child(name).path, bytes]));
  const describe = (bytes?: Uint8Array): FileInfo => ({ kind: bytes ? "file" : "folder", size: bytes?.length ?? 0 });
  return {
    ...storage,
    stat: async (path) => (byPath.has(path) || path === folder.path ? describe(byPath.get(path)) : storage.stat(path)),
    async list(path) {
      const listing = new Map((await storage.stat(path)) ? await storage.list(path) : []);
      if (path === folder.path) for (const [name, bytes] of added) listing.set(name, describe(bytes));
      return listing;
    },
    open(path, info) {
      const bytes = byPath.get(path);
      return bytes ? memoryBytes(bytes, path) : storage.open(path, info);
    },
  };
}
