// The step of a job that runs rules, and makes the checks that need a tensor's values.
import { firstDifference } from "../engine/compare.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { type Regrouped, regroup } from "../rules/parameters.ts";
import type { RuleOptions } from "../rules/rule.ts";
import { Findings, runSteps } from "../rules/run.ts";
import { reversed, type Step } from "../rules/compile.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { locate } from "../storage/locate.ts";

export interface RewriteContext {
  readonly report: Report;
  readonly reading: ReadOptions;
}

export async function applyRules(snapshot: Snapshot, options: RuleOptions, context: RewriteContext): Promise<Snapshot> {
  const steps = await loadSteps(options);
  const regrouped = regroup(snapshot, true);
  const findings = new Findings();
  const parameters = runSteps(steps, regrouped.parameters, findings);
  await settle(findings, regrouped, "dropped by a rule", context);
  const result = regrouped.restore(parameters);
  if (result.entries.length === 0) throw new RestitchError("invalid", "the rules leave nothing to write");
  // Checks guard entries by name, and what a rule made may come from any of them.
  const names = new Map(snapshot.entries.map(({ name, value }) => [name, value]));
  const made = result.entries.filter(({ name, value }) => names.get(name) !== value).map(({ name }) => name);
  return { ...result, checks: snapshot.checks?.map((check) => ({ ...check, guards: [...check.guards, ...made] })) };
}

async function loadSteps({ rules, reverse }: RuleOptions): Promise<Step[]> {
  if (rules === undefined) throw new RestitchError("invalid", "--reverse needs --rules");
  const { checkRules, parseRules } = await import("../rules/parse.ts");
  const steps =
    typeof rules === "string" ? parseRules(await (await locate(rules)).readText(), rules) : checkRules(rules);
  return reverse ? reversed(steps) : steps;
}

/** Reports what steps left out, and refuses their result where it would be wrong. */
export async function settle(
  { dropped, merged, duplicates, restructured }: Findings,
  { stray }: Regrouped,
  reasonDropped: string,
  { report, reading }: RewriteContext,
): Promise<void> {
  if (restructured && stray) {
    throw new RestitchError("unsupported", "this optimizer state names no weight, so it cannot follow the weights", {
      file: reading.origin,
      tensor: stray.name,
      hint: "Pass --weights-only to leave the optimizer behind",
    });
  }
  for (const { kept, removed } of duplicates) {
    const difference = await firstDifference(kept, removed, reading);
    if (!difference) continue;
    const reason = `it and ${JSON.stringify(kept.name)} are to be one tensor, but they differ ${difference}`;
    throw new RestitchError("invalid", reason, { file: reading.origin, tensor: removed.name });
  }
  for (const entry of dropped) report.omit(entry, reasonDropped);
  for (const entry of merged) report.omit(entry, "a copy of a tensor that is kept");
}
