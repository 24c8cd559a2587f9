// The one list of checks. A command chooses only how much they may read.
import { type Check, COSTS, type Subject } from "./check.ts";
import { checkAllContent, compareSmallTensors } from "./content.ts";
import { checkConfigs, checkExtraState, openViews, withExtraState } from "./files.ts";
import type { Findings } from "./findings.ts";
import { checkManifest } from "./manifest.ts";
import { checkMixedSteps, noteLateFiles } from "./mixed-steps.ts";
import { checkParamGroups } from "./param-groups.ts";
import { checkPlaceholders } from "./placeholders.ts";
import { checkOtherCopies } from "./stale-weights.ts";
import { checkStructure } from "./structure.ts";

/** In the order in which `verify` reports. */
const CHECKS: readonly Check[] = [
  { cost: "index", run: checkStructure, skipInJobs: true },
  { cost: "all-data", run: checkAllContent },
  { cost: "index", run: checkPlaceholders },
  { cost: "index", run: checkParamGroups },
  { cost: "small-reads", run: checkMixedSteps },
  { cost: "small-reads", run: checkExtraState },
  { cost: "small-reads", run: checkConfigs, skipInJobs: true },
  {
    cost: "small-reads",
    run: async ({ snapshot }) => void (await snapshot.evidence?.checkIndex?.()),
    skipInJobs: true,
  },
  { cost: "small-reads", run: checkOtherCopies },
  { cost: "index", run: noteLateFiles, skipInJobs: true },
  { cost: "small-reads", run: checkManifest },
  { cost: "small-reads", run: compareSmallTensors },
];
const CHEAPEST_FIRST = CHECKS.toSorted((a, b) => COSTS.indexOf(a.cost) - COSTS.indexOf(b.cost));

/** With `stopEarly`, nothing more is read once a check has found damage. */
export async function runChecks(
  given: Omit<Subject, "views">,
  findings: Findings,
  { stopEarly = false } = {},
): Promise<void> {
  const withFiles = given.wanted ? given : { ...given, snapshot: await withExtraState(given.snapshot, given.place) };
  const subject = { ...withFiles, views: await openViews(withFiles, findings) };
  for (const { cost, skipInJobs, run } of stopEarly ? CHEAPEST_FIRST : CHECKS) {
    if (stopEarly && findings.found.length > 0) return;
    if (COSTS.indexOf(cost) > COSTS.indexOf(subject.cost) || (skipInJobs && subject.wanted)) continue;
    try {
      await run(subject, findings);
    } catch (error) {
      findings.catch(error);
    }
  }
}
