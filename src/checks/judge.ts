// The one judgement of a step, for `latest`, `prune`, `convert` and the Checkpointer.
import type { ReadOptions } from "../engine/read.ts";
import type { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import { option } from "../option-names.ts";
import type { Entry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Place } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import type { Cost } from "./check.ts";
import { Findings, findingAsError, isDamage } from "./findings.ts";
import { runChecks } from "./list.ts";

export type { Cost };

export interface JudgeOptions extends ReadOptions {
  /** The default is "small-reads". */
  cost?: Cost;
  /** At "all-data", whether to search for NaN and infinity. The default is true. */
  values?: boolean;
  /** The folders in the step that must each hold a checkpoint. By default, those that `partsOfStep` finds. */
  parts?: readonly string[];
  open?: (folder: Place) => Promise<Snapshot>;
}

/** `snapshot` is that of the step's first part. */
export type Judgement =
  | { readonly snapshot: Snapshot; readonly fault?: undefined }
  | { readonly snapshot?: undefined; readonly fault: RestitchError };

/** A step of reinforcement learning holds a checkpoint for each of its models. Most steps have no parts. */
export async function partsOfStep(step: Place): Promise<string[]> {
  return (await step.isFolder()) && (await step.child("critic").isFolder()) ? ["actor", "critic"] : [];
}

/** Whether a run could resume from a step. A failing storage or an unknown format says nothing of that, and is thrown. */
export async function judgeStep(step: Place, options: JudgeOptions = {}): Promise<Judgement> {
  const { open = openSnapshot, parts = await partsOfStep(step) } = options;
  options.signal?.throwIfAborted();
  const snapshots: Snapshot[] = [];
  for (const folder of parts.length > 0 ? parts.map((name) => step.child(name)) : [step]) {
    let snapshot: Snapshot;
    try {
      snapshot = await open(folder);
    } catch (fault) {
      if (!isDamage(fault)) throw fault;
      return { fault };
    }
    const [finding] = (await firstFindings(snapshot, step.storage, options)).found;
    if (finding) return { fault: findingAsError(finding) };
    snapshots.push(snapshot);
  }
  return { snapshot: snapshots[0] };
}

/**
 * For a job that is about to read `wanted`: throws the first damage that small reads show, and that the job would not
 * meet by itself. Returns warnings.
 */
export async function refuseDamage(
  snapshot: Snapshot,
  wanted: readonly Entry[],
  storage: Storage,
  options: ReadOptions = {},
): Promise<string[]> {
  const { found, warnings } = await firstFindings(snapshot, storage, options, wanted);
  if (found.length === 0) return [...warnings];
  const advice = `\`restitch verify\` lists all damage, and ${option("check", false)} goes on regardless`;
  throw findingAsError(found[0], advice);
}

async function firstFindings(
  snapshot: Snapshot,
  storage: Storage,
  { cost = "small-reads", values = true, signal, memory, threads, onProgress }: JudgeOptions,
  wanted?: readonly Entry[],
): Promise<Findings> {
  const { origin } = snapshot;
  const findings = new Findings(origin);
  const reading = { signal, memory, threads, origin, onProgress: wanted ? undefined : onProgress };
  const subject = { snapshot, place: new Place(storage, origin), cost, wanted, values, reading };
  await runChecks(subject, findings, { stopEarly: true });
  return findings;
}
