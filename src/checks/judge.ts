// The one judgement of a step, for `latest`, `prune`, `convert` and the Checkpointer.
import type { ReadOptions } from "../engine/read.ts";
import type { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";

import type { Entry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Place } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import { refuseEvidentDamage } from "./evident.ts";
import { checkExtraState, openFiles, sideStateFiles } from "./files.ts";
import { Findings, findingAsError, isDamage } from "./findings.ts";
import { findMixedSteps } from "./mixed-steps.ts";
import { verifyPlace } from "./verify.ts";
import { assertWhole } from "./whole-steps.ts";

/** How much a check reads. Each level includes those before it. */
export type Cost = "index" | "small-reads" | "checksums" | "all-data";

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
  return (await step.child("critic").stat())?.kind === "folder" ? ["actor", "critic"] : [];
}

/** Whether a run could resume from a step. A failing storage or an unknown format says nothing of that, and is thrown. */
export async function judgeStep(step: Place, options: JudgeOptions = {}): Promise<Judgement> {
  const { cost = "small-reads", open = openSnapshot, signal } = options;
  signal?.throwIfAborted();
  const parts = options.parts ?? (await partsOfStep(step));
  const snapshots: Snapshot[] = [];
  try {
    for (const folder of parts.length > 0 ? parts.map((name) => step.child(name)) : [step]) {
      const snapshot = await open(folder);
      snapshots.push(snapshot);
      assertWhole(snapshot);
      if (cost === "index") continue;
      const origin = new Place(folder.storage, snapshot.origin);
      const findings = new Findings(origin.path);
      await checkExtraState(snapshot, origin, findings);
      const rankFiles = await openFiles(sideStateFiles(snapshot), folder.storage, findings);
      await findMixedSteps(snapshot, rankFiles, origin, findings, { signal });
      if (findings.found.length > 0) throw findingAsError(findings.found[0]);
      if (cost === "small-reads") continue;
      const [finding] = (
        await verifyPlace(folder, { ...options, values: cost === "all-data" && options.values !== false })
      ).findings;
      if (finding) throw findingAsError(finding);
    }
    return { snapshot: snapshots[0] };
  } catch (fault) {
    if (!isDamage(fault)) throw fault;
    return { fault };
  }
}

/** Throws the first damage that the checks up to small reads find in the `wanted` entries. Returns warnings. */
export function refuseDamage(
  snapshot: Snapshot,
  wanted: readonly Entry[],
  storage: Storage,
  options: ReadOptions = {},
): Promise<string[]> {
  return refuseEvidentDamage(snapshot, wanted, storage, options);
}
