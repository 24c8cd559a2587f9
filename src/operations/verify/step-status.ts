import type { RestitchError } from "../../errors.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import { examineStep } from "../../frameworks/whole-steps.ts";
import { Place } from "../../storage/place.ts";
import { checkExtraState, checkRankSteps, openFiles, sideStateFiles } from "./files.ts";
import { Findings, findingAsError } from "./findings.ts";
import { findMixedSteps } from "./steps.ts";

/**
 * Why a run could not resume from a step, as far as that shows without reading tensors: its index, the sizes of its
 * files, its per-rank state and its step counts.
 */
export async function faultOfStep(
  folder: Place,
  iteration: Iteration,
  signal?: AbortSignal,
): Promise<RestitchError | undefined> {
  signal?.throwIfAborted();
  const { snapshot, fault } = await examineStep(folder, iteration);
  if (!snapshot) return fault;
  const origin = new Place(folder.storage, snapshot.origin);
  const findings = new Findings(origin.path);
  await checkExtraState(snapshot, origin, findings);
  checkRankSteps(await openFiles(sideStateFiles(snapshot), folder.storage, findings), findings);
  await findMixedSteps(snapshot.entries, origin, findings, { signal });
  return findings.found.length > 0 ? findingAsError(findings.found[0]) : undefined;
}
