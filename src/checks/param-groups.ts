// DCP keeps one rank's value of an object. Pipeline stages that save their optimizers under one key so lose all
// `param_groups` but one stage's, and torch cannot resume the others.
import { examples } from "../collections.ts";
import { itemsOf } from "../encodings/pickle/values.ts";
import type { Subject } from "./check.ts";
import type { Findings } from "./findings.ts";

/** For a group's list of parameters, the name of its optimizer, with the dot. */
function prefixOf(name: string): string | undefined {
  const list = /param_groups\.\d+\.params(\.\d+)?$/.exec(name);
  return list ? name.slice(0, list.index) : undefined;
}

export function checkParamGroups({ snapshot, wanted }: Subject, findings: Findings): void {
  // A reader that declares the groups has made them itself.
  if (snapshot.optimizer) return;
  const entries = (wanted ?? snapshot.entries).filter(({ role }) => role?.kind === "optimizer");
  const optimizers = new Set(entries.flatMap(({ name }) => prefixOf(name) ?? []));
  for (const prefix of optimizers) {
    const lists = snapshot.entries.filter(({ name }) => prefixOf(name) === prefix);
    if (lists.some(({ damage }) => damage)) continue;
    const grouped = new Set(lists.flatMap(({ value }) => itemsOf(value) ?? [value]).map(String));
    const trained = new Set(
      entries.flatMap(({ name, role }) =>
        role?.kind === "optimizer" && name.startsWith(`${prefix}state.`) ? (role.parameter ?? []) : [],
      ),
    );
    const ungrouped = [...trained].filter((parameter) => !grouped.has(parameter));
    // Where no name matches, the groups and the state call parameters by different names.
    if (ungrouped.length === 0 || ungrouped.length === trained.size) continue;
    findings.add({
      kind: "param-groups",
      reason: `no group lists ${examples(ungrouped)}, though the optimizer has state for each`,
      tensor: `${prefix}param_groups`,
      hint: "Pipeline stages may have saved their optimizers under one key. Save each under its own, or with flatten_optimizer_state_dict. The weights are sound",
    });
  }
}
