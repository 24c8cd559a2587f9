import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import { type Iteration, TRACKER_FILE } from "../formats/run-folder.ts";
import { option } from "../option-names.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Place } from "../storage/place.ts";
import { checkShardIndexes } from "./files.ts";
import { type Finding, Findings, isDamage } from "./findings.ts";
import { partsOfStep } from "./judge.ts";
import { runChecks } from "./list.ts";
import { openOrExplain } from "./opening.ts";
import { checkPlaceholders } from "./placeholders.ts";
import { checkTracker } from "./tracker.ts";

/** Options of {@link verify}. */
export interface VerifyOptions extends Resources {
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Whether to look for NaN and infinity. The default is true. */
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
  const { iteration, values = true, signal, memory, threads, onProgress } = options;
  signal?.throwIfAborted();
  const { step, parts } = await openParts(place, iteration);
  const findings = new Findings(step.path);
  for (const { given, opened } of parts) {
    const snapshot = opened instanceof RestitchError ? await reportUnopened(opened, given, findings) : opened;
    const { origin, warnings = [] } = snapshot;
    for (const warning of warnings) findings.warnings.add(warning);
    const reading = { signal, memory, threads, onProgress, origin };
    await runChecks({ snapshot, place: new Place(place.storage, origin), cost: "all-data", values, reading }, findings);
  }
  if (iteration === undefined) await checkTracker(place, findings);
  if (!values)
    findings.unchecked.add(`values were not searched for NaN and infinity, because of ${option("values", false)}`);

  const snapshots = parts.flatMap(({ opened }) => (opened instanceof RestitchError ? [] : opened));
  return {
    ok: findings.found.length === 0,
    path: step.path,
    format: snapshots.at(0)?.format,
    tensors: snapshots.flatMap(({ entries }) => entries.filter(isTensorEntry)).length,
    checksummedBytes: findings.checksummedBytes,
    findings: findings.found,
    warnings: [...findings.warnings],
    unchecked: [...findings.unchecked],
  };
}

interface Part {
  readonly given: Place;
  readonly opened: Snapshot | RestitchError;
}

/** The one checkpoint that a path means, or each of those in its step, such as an actor and a critic. */
async function openParts(place: Place, iteration: VerifyOptions["iteration"]): Promise<{ step: Place; parts: Part[] }> {
  const open = (given: Place, chosen?: typeof iteration): Promise<Part["opened"]> =>
    openOrExplain(given, { iteration: chosen }).catch((error) => rawIfPlaceholders(given, chosen, error));
  const [first] = await Promise.allSettled([open(place, iteration)]);
  const outcome = first.status === "fulfilled" ? first.value : first.reason;
  // Opening ends in the step, or in one of its parts.
  const path = outcome instanceof RestitchError ? outcome.file : outcome.origin;
  const reached = new Place(place.storage, path ?? place.path);
  for (const step of [reached, reached.parent].filter(({ path }) => path.length >= place.path.length)) {
    const parts: Part[] = [];
    for (const name of await partsOfStep(step)) {
      const given = step.child(name);
      const opened = await open(given).catch((error) => (isDamage(error) ? error : Promise.reject(error)));
      parts.push({ given, opened });
    }
    if (parts.length > 0) return { step, parts };
  }
  if (first.status === "rejected") throw first.reason;
  const step = first.value instanceof RestitchError ? place : reached;
  return { step, parts: [{ given: place, opened: first.value }] };
}

/** Placeholders can keep a reader from working out the layout. They are then the cause to name, in the stored keys. */
async function rawIfPlaceholders(place: Place, iteration: Iteration | undefined, error: unknown): Promise<Snapshot> {
  if (!(error instanceof RestitchError) || error.code !== "unsupported") throw error;
  const raw = await openSnapshot(place, { iteration, raw: true }).catch(() => undefined);
  const findings = new Findings(place.path);
  if (raw) checkPlaceholders({ snapshot: raw }, findings);
  if (!raw || findings.found.length === 0) throw error;
  return raw;
}

/** Returns a snapshot with no entries, by which the checks still find the folder's files. */
async function reportUnopened(error: RestitchError, place: Place, findings: Findings): Promise<Snapshot> {
  const folder = await folderAround(error, place);
  if (folder) await checkShardIndexes(folder, findings).catch((other) => findings.catch(other));
  if (error.file !== place.child(TRACKER_FILE).path && !findings.has(error)) findings.addError("unreadable", error);
  findings.unchecked.add("the checkpoint does not open, so its files were checked only one by one");
  const readStored = async (): Promise<Snapshot["entries"]> =>
    (folder && (await openSnapshot(folder, { raw: true }).catch(() => undefined))?.entries) ?? [];
  return { format: "", origin: (folder ?? place).path, entries: [], sideFiles: new Map(), evidence: { readStored } };
}

/** The folder in which opening failed, unless the checkpoint is a single file. */
async function folderAround({ file }: RestitchError, place: Place): Promise<Place | undefined> {
  if (!(await place.isFolder())) return undefined;
  const culprit = new Place(place.storage, file?.startsWith(`${place.path}/`) ? file : place.path);
  for (const folder of [culprit, culprit.parent]) if (await folder.isFolder()) return folder;
  return undefined;
}
