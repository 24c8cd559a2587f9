// Runs rules on a checkpoint, and makes the checks that need a tensor's values.

import { firstDifference } from "../engine/compare.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type CompiledRule, reversed } from "../rules/compile.ts";
import { type Regrouped, regroup } from "../rules/parameters.ts";
import type { RuleOptions } from "../rules/rule.ts";
import { RuleEffects, runRules } from "../rules/run.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { locate } from "../storage/locate.ts";

export interface RewriteContext {
  readonly report: Report;
  readonly reading: ReadOptions;
}

export async function applyRules(snapshot: Snapshot, options: RuleOptions, context: RewriteContext): Promise<Snapshot> {
  const compiled = await loadRules(options);
  const regrouped = regroup(snapshot, true);
  const effects = new RuleEffects();
  const parameters = runRules(compiled, regrouped.parameters, effects);
  await settle(effects, regrouped, "dropped by a rule", context);
  const result = regrouped.restore(parameters);
  if (result.entries.length === 0) throw new RestitchError("invalid", "the rules leave nothing to write");
  // Checks guard entries by name, and what a rule made may come from any of them.
  const names = new Map(snapshot.entries.map(({ name, value }) => [name, value]));
  const made = result.entries.filter(({ name, value }) => names.get(name) !== value);
  const alsoGuards = new Set(made.map(({ name }) => name));
  return { ...result, checks: snapshot.checks?.map((check) => ({ ...check, alsoGuards })) };
}

async function loadRules({ rules, reverse }: RuleOptions): Promise<CompiledRule[]> {
  if (rules === undefined) throw new RestitchError("invalid", `${option("reverse")} needs ${option("rules")}`);
  const { checkRules, parseRules } = await import("../rules/parse.ts");
  const compiled =
    typeof rules === "string" ? parseRules(await (await locate(rules)).readText(), rules) : checkRules(rules);
  return reverse ? reversed(compiled) : compiled;
}

/** Reports what rules left out, and refuses their result where it would be wrong. */
export async function settle(
  { dropped, merged, duplicates, restructured }: RuleEffects,
  { stray }: Regrouped,
  reasonDropped: string,
  { report, reading }: RewriteContext,
): Promise<void> {
  if (restructured && stray) {
    throw new RestitchError("unsupported", "this optimizer state names no weight, so it cannot follow the weights", {
      file: reading.origin,
      tensor: stray.name,
      hint: `Pass ${option("weightsOnly")} to leave the optimizer behind`,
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
