// Finds the checkpoint that a path means, and reads it with the format that recognizes it.

import { abridged } from "../collections.ts";
import { errorsAbout, RestitchError } from "../errors.ts";
import { isModelFile } from "../models/model-files.ts";
import { option } from "../option-names.ts";
import { withRoles } from "../state/roles.ts";
import { withSideFiles } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { readRange } from "../storage/bytes.ts";
import { lfsPointerAt } from "../storage/lfs.ts";
import { localStorage } from "../storage/local.ts";
import type { Place } from "../storage/place.ts";
import { warningsOf } from "../storage/read-only.ts";
import { holdsNamedWeights, huggingFaceReader } from "./huggingface/reader.ts";
import { asOneRank } from "./missing-ranks.ts";
import type { Listing, ReadOptions } from "./reader.ts";
import { FORMATS } from "./registry.ts";
import { type Iteration, iterationOf, stepFolderName, TRACKER_FILE } from "./run-folder.ts";
import { type RunFolder, readRunFolder } from "./run-steps.ts";

const HEAD_BYTES = 64;
/** By the file that lists their parts. No one part may be taken for the whole. */
const COMPOSITE_MODELS = new Map([
  ["model_index.json", "a diffusers pipeline"],
  ["modules.json", "a sentence-transformers model"],
]);

/** The checkpoint at a file, a checkpoint folder or a run folder, with a role on every entry. */
export async function openSnapshot(place: Place, options: ReadOptions = {}): Promise<Snapshot> {
  const snapshot = await errorsAbout({ file: place.path }, () => read(place, options));
  if (options.iteration !== undefined && options.iteration !== snapshot.iteration) {
    const reason = "it is not a run folder, so an iteration cannot be chosen";
    throw new RestitchError("invalid", reason, { file: place.path });
  }
  const pointers = await Promise.all(
    [...snapshot.sideFiles].filter(([name]) => isModelFile(name)).map(([, bytes]) => lfsPointerAt(bytes)),
  );
  const warnings = [
    ...warningsOf(place.storage),
    ...(snapshot.warnings ?? []),
    ...pointers.flatMap((pointer) => pointer?.message ?? []),
  ];
  return { ...snapshot, entries: withRoles(snapshot.entries), warnings };
}

async function read(place: Place, options: ReadOptions): Promise<Snapshot> {
  const info = await place.stat();
  if (info) return info.kind === "folder" ? readFolder(place, options) : readFile(place, options);
  // Lightning and NeMo call a distributed checkpoint `name.ckpt`, and store it in the folder `name`.
  const folder = /^(.*[^.])\.ckpt$/.exec(place.name)?.[1];
  if (folder && (await place.parent.child(folder).isFolder())) return readFolder(place.parent.child(folder), options);
  await assertNotDisplaced(place);
  const reason = ["no such file or folder", ...warningsOf(place.storage)].join("; ");
  throw new RestitchError("not-found", reason, { hint: await hubHint(place) });
}

/** For a path that is missing, and looks like `org/name`. */
export async function hubHint({ path, parent }: Place): Promise<string | undefined> {
  const isHubName = /^\w[\w.-]*\/\w[\w.-]*$/.test(path) && !path.endsWith(".json") && !(await parent.stat());
  return isHubName ? `For a model on the Hugging Face Hub, write hf://${path}` : undefined;
}

/** Where two names cannot be swapped, a writer may die between moving the old folder aside and the new one in. */
async function assertNotDisplaced(missing: Place): Promise<void> {
  if (missing.storage !== localStorage) return;
  const old = await (await import("../storage/staging/staging.ts")).findDisplaced(missing);
  if (!old) return;
  throw new RestitchError("not-found", `a job was replacing it, and what it held is complete in ${old.path}`, {
    file: missing.path,
    hint: "Run that job again, or move the folder back",
  });
}

async function readFile(file: Place, options: ReadOptions): Promise<Snapshot> {
  if (/\.(distcp|metadata|index\.json)$/.test(file.name) || [TRACKER_FILE, "config.json"].includes(file.name)) {
    throw new RestitchError("invalid", "it is only one file of a checkpoint", {
      hint: `Give its folder, ${file.parent.path}`,
    });
  }
  const bytes = await file.open();
  const head = await readRange(bytes, 0, Math.min(bytes.size, HEAD_BYTES));
  const reader = FORMATS.find((format) => format.file?.recognizes(head, file.name))?.file;
  if (reader) return guardedIfPart(await reader.read(bytes, options, file), file);
  if (bytes.size === 0) throw new RestitchError("damaged", "the file is empty");
  const start = JSON.stringify(head.toString("latin1", 0, 16));
  throw new RestitchError("unsupported", `it is in no known checkpoint format: it begins ${start}`);
}

async function guardedIfPart(snapshot: Snapshot, file: Place): Promise<Snapshot> {
  const whole = (await Promise.all(FORMATS.map(({ wholeOf }) => wholeOf?.(file)))).find(Boolean);
  return whole ? asOneRank(snapshot, `Give its folder, ${whole.path}`) : snapshot;
}

async function readFolder(folder: Place, options: ReadOptions): Promise<Snapshot> {
  const listing = await folder.list();
  const isTracked = listing.has(TRACKER_FILE);
  if (isTracked || options.iteration !== undefined) {
    const run = await readRunFolder(folder, listing);
    const iteration = options.iteration ?? (await run.tracker?.read());
    // A format with its own tracker can know folders that are no steps, such as a Universal Checkpoint.
    const isRun = isTracked || (run.steps.size > 0 && !run.tracker);
    if (iteration !== undefined && (isRun || run.steps.has(iteration))) return readRun(run, iteration, options);
  }
  const revision = await mainRevisionIn(folder, listing);
  if (revision) return readFolder(revision, options);
  const reader =
    FORMATS.find((format) => format.folder?.recognizes(listing))?.folder ??
    ((await holdsNamedWeights(folder, listing)) ? huggingFaceReader : undefined);
  const snapshot = await (reader ? reader.read(folder, listing, options) : readBelow(folder, listing, options));
  return { ...snapshot, iteration: snapshot.iteration ?? iterationOf(folder.name) };
}

/** A model's folder in the Hub's cache has a snapshot of each revision that was downloaded. */
async function mainRevisionIn(folder: Place, listing: Listing): Promise<Place | undefined> {
  if (!listing.has("snapshots") || !listing.has("blobs")) return undefined;
  const [snapshots, main] = [folder.child("snapshots"), folder.child("refs/main")];
  return (await main.stat()) ? snapshots.child((await main.readText()).trim()) : snapshots;
}

async function readRun(
  { place: run, listing, steps }: RunFolder,
  iteration: Iteration,
  options: ReadOptions,
): Promise<Snapshot> {
  const readStep = (name: string): Promise<Snapshot> =>
    readFolder(run.child(name), { ...options, iteration: undefined });
  try {
    const name = steps.get(iteration);
    if (name === undefined) {
      await assertNotDisplaced(run.child(stepFolderName(iteration)));
      throw new RestitchError("not-found", `it has no iteration ${iteration}`, { file: run.path });
    }
    return await withSideFiles({ ...(await readStep(name)), iteration }, run, listing, isModelFile);
  } catch (error) {
    if (!(error instanceof RestitchError) || !["not-found", "damaged"].includes(error.code)) throw error;
    for (const [other, name] of [...steps].reverse()) {
      if (other === iteration || !(await readStep(name).catch(() => undefined))) continue;
      const chosen = options.iteration === undefined ? `The tracker names iteration ${iteration}; the` : "The";
      const hint = `${chosen} newest that opens is ${name}: choose it with ${option("iteration", other)}`;
      throw new RestitchError(error.code, error.reason, { file: error.file, tensor: error.tensor, hint });
    }
    throw error;
  }
}

/** Trainers often put the checkpoint one level down. */
async function readBelow(folder: Place, listing: Listing, options: ReadOptions): Promise<Snapshot> {
  const found: string[] = [];
  for (const [name, { kind }] of listing) {
    if (kind !== "folder" || name.startsWith(".")) continue;
    const child = folder.child(name);
    const inner = await child.list().catch(() => new Map());
    if (inner.has(TRACKER_FILE) || FORMATS.some((format) => format.folder?.recognizes(inner))) found.push(name);
  }
  for (const { fallback } of FORMATS) {
    const isTried = fallback?.recognizes(listing) && (found.length === 0 || fallback.isSure?.(listing));
    const snapshot = isTried && (await fallback?.read(folder, listing, options));
    if (snapshot) return snapshot;
  }
  const whole = [...COMPOSITE_MODELS].find(([index]) => listing.has(index))?.[1];
  if (whole && found.length > 0) {
    const hint = `Give one at a time, such as ${folder.child(found[0]).path}`;
    throw new RestitchError("invalid", `it is ${whole}, made of: ${found.join(", ")}`, { file: folder.path, hint });
  }
  if (found.length === 1)
    return withSideFiles(await readFolder(folder.child(found[0]), options), folder, listing, isModelFile);

  if (found.length > 1) {
    const hint = `Give one of them, such as ${folder.child(found[0]).path}`;
    throw new RestitchError("invalid", `it holds several checkpoints: ${abridged(found)}`, { file: folder.path, hint });
  }
  const files = [...listing.keys()].filter((name) => /\.(safetensors|pt|pth|bin|ckpt|pdparams|pdopt)$/.test(name));
  const reason = listing.size === 0 ? "the folder is empty" : "the folder holds no checkpoint in a known format";
  throw new RestitchError("not-found", [reason, ...warningsOf(folder.storage)].join("; "), {
    file: folder.path,
    hint: files.length > 0 ? `If you meant one of its files, give that: ${abridged(files)}` : undefined,
  });
}
