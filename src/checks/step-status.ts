import type { RestitchError } from "../errors.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { Place } from "../storage/place.ts";
import { checkExtraState, openFiles, sideStateFiles } from "./files.ts";
import { Findings, findingAsError } from "./findings.ts";
import { findMixedSteps } from "./mixed-steps.ts";
import { examineStep } from "./whole-steps.ts";

/** A step of reinforcement learning holds a checkpoint for each of its models. */
export async function checkpointsOfStep(step: Place): Promise<Place[]> {
  const models = ["actor", "critic"].map((name) => step.child(name));
  return (await models[1].stat())?.kind === "folder" ? models : [step];
}

/**
 * Why a run could not resume from a step, as far as that shows without reading tensors: its index, the sizes of its
 * files, its per-rank state and its step counts.
 */
export async function faultOfStep(
  step: Place,
  iteration: Iteration,
  signal?: AbortSignal,
): Promise<RestitchError | undefined> {
  signal?.throwIfAborted();
  for (const folder of await checkpointsOfStep(step)) {
    const fault = await faultOf(folder, iteration, signal);
    if (fault) return fault;
  }
  return undefined;
}

async function faultOf(folder: Place, iteration: Iteration, signal?: AbortSignal): Promise<RestitchError | undefined> {
  const { snapshot, fault } = await examineStep(folder, iteration);
  if (!snapshot) return fault;
  const origin = new Place(folder.storage, snapshot.origin);
  const findings = new Findings(origin.path);
  await checkExtraState(snapshot, origin, findings);
  const rankFiles = await openFiles(sideStateFiles(snapshot), folder.storage, findings);
  await findMixedSteps(snapshot, rankFiles, origin, findings, { signal });
  return findings.found.length > 0 ? findingAsError(findings.found[0]) : undefined;
}
