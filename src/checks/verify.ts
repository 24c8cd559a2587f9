import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { RestitchError } from "../errors.ts";
import { INDEX_FILE } from "../formats/dcp/index-file.ts";
import { openSnapshot } from "../formats/open.ts";
import { TRACKER_FILE } from "../formats/run-folder.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Place } from "../storage/place.ts";
import { checkContent } from "./content.ts";
import { checkConfigs, checkExtraState, checkShardIndexes, companionFiles, openFiles, stateFilesIn } from "./files.ts";
import { type Finding, Findings } from "./findings.ts";
import { checkManifest } from "./manifest.ts";
import { checkRankSteps, findMixedSteps, noteLateRanks } from "./mixed-steps.ts";
import { openOrExplain } from "./opening.ts";
import { findPlaceholders } from "./placeholders.ts";
import { checkTracker } from "./tracker.ts";

/** Options of {@link verify}. */
export interface VerifyOptions extends Resources {
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Also look for NaN and infinity. */
  values?: boolean;
  /** Stops the check. */
  signal?: AbortSignal;
  /** Called as bytes are read. */
  onProgress?: (progress: Progress) => void;
}

/** What {@link verify} found. */
export interface VerifyResult {
  /** Whether there are no findings. */
  readonly ok: boolean;
  /** The file or folder that was checked: in a run folder, that of the step. */
  readonly path: string;
  /** Its format, if it opened. */
  readonly format: string | undefined;
  /** How many tensors it holds. */
  readonly tensors: number;
  /** How many stored bytes were held against a recorded CRC. */
  readonly checksummedBytes: number;
  /** All the damage. */
  readonly findings: readonly Finding[];
  /** Oddities that a sound checkpoint can have too. */
  readonly warnings: readonly string[];
  /** What could not be checked. */
  readonly unchecked: readonly string[];
}

export async function verifyPlace(place: Place, options: VerifyOptions = {}): Promise<VerifyResult> {
  const { iteration, values, signal, memory, threads, onProgress } = options;
  signal?.throwIfAborted();
  const opened = await openOrExplain(place, { iteration }).catch((error) => rawIfHollow(place, iteration, error));
  const logical = opened instanceof RestitchError ? undefined : opened;
  const origin = new Place(place.storage, logical?.origin ?? place.path);
  const reading = { signal, memory, threads, origin: origin.path };
  const findings = new Findings(origin.path);
  const note = (error: unknown): void => findings.catch(error);
  for (const warning of logical?.warnings ?? []) findings.warnings.add(warning);

  const folder = opened instanceof RestitchError ? await folderAround(opened, place) : await asFolder(origin);
  if (opened instanceof RestitchError) {
    if (folder) await checkShardIndexes(folder, findings).catch(note);
    if (opened.file !== place.child(TRACKER_FILE).path && !findings.has(opened))
      findings.addError("unreadable", opened);
    findings.unchecked.add("the checkpoint does not open, so its files were checked only one by one");
  }
  const others = folder ? await otherViews(logical, folder, findings) : [];
  const { checkedBytes } = await checkContent(logical, others, findings, { ...reading, values, onProgress });
  if (logical) {
    findPlaceholders(logical.entries, findings);
    if (logical.format === "hf" && logical.entries.length === 0) {
      findings.add({ kind: "placeholder", reason: "it is an empty placeholder: the model holds no weights" });
    }
    await findMixedSteps(logical, others, origin, findings, reading).catch(note);
    await checkExtraState(logical, origin, findings);
    await checkConfigs(logical, findings);
  } else checkRankSteps(others, findings);
  if (folder) {
    await noteLateRanks(folder, findings);
    const hashed = await checkManifest(folder, findings, { ...reading, onProgress }).catch(note);
    if (!hashed?.has(folder.child(INDEX_FILE).path) && (await folder.child(INDEX_FILE).stat())) {
      findings.unchecked.add(`${INDEX_FILE} has no checksum, so a changed name in it goes unnoticed`);
    }
  }
  if (iteration === undefined) await checkTracker(place, findings);
  if (!values) findings.unchecked.add("values were not searched for NaN and infinity: --values does that");

  return {
    ok: findings.found.length === 0,
    path: origin.path,
    format: logical?.format,
    tensors: logical?.entries.filter(isTensorEntry).length ?? 0,
    checksummedBytes: checkedBytes,
    findings: findings.found,
    warnings: [...findings.warnings],
    unchecked: [...findings.unchecked],
  };
}

/** Placeholders can keep a reader from working out the layout. They are then the cause to name, in the stored keys. */
async function rawIfHollow(place: Place, iteration: VerifyOptions["iteration"], error: unknown): Promise<Snapshot> {
  if (!(error instanceof RestitchError) || error.code !== "unsupported") throw error;
  const raw = await openSnapshot(place, { iteration, raw: true }).catch(() => undefined);
  const findings = new Findings(place.path);
  // ZeRO-3 stores placeholders by design.
  if (raw && !raw.format.startsWith("deepspeed")) findPlaceholders(raw.entries, findings);
  if (!raw || findings.found.length === 0) throw error;
  return raw;
}

async function asFolder(place: Place): Promise<Place | undefined> {
  return (await place.stat())?.kind === "folder" ? place : undefined;
}

/** The folder in which opening failed, unless the checkpoint is a single file. */
async function folderAround({ file }: RestitchError, place: Place): Promise<Place | undefined> {
  if (!(await asFolder(place))) return undefined;
  const culprit = new Place(place.storage, file?.startsWith(`${place.path}/`) ? file : place.path);
  return (await asFolder(culprit)) ?? asFolder(culprit.parent);
}

/** The stored keys of a format that is built on DCP, and each file that can be read on its own. */
async function otherViews(logical: Snapshot | undefined, folder: Place, findings: Findings): Promise<Snapshot[]> {
  const paths = await (logical ? companionFiles(logical, folder) : stateFilesIn([folder]));
  const views = await openFiles(paths, folder.storage, findings);
  if (logical?.format === "dcp" || !(await folder.child(INDEX_FILE).stat())) return views;
  const raw = await openSnapshot(folder, { raw: true }).catch((error) => findings.catch(error));
  return raw ? [raw, ...views] : views;
}
