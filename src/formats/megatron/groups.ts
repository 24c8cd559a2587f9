// Parameter groups. Megatron saves their options without names, so membership follows from its rules.
import { entriesOf, itemsOf, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { repr } from "../../state/repr.ts";
import type { Shape } from "../../tensor/box.ts";
import type { Args } from "./args.ts";
import { isVocabulary } from "./names.ts";

export interface GroupMember {
  readonly name: string;
  readonly shape: Shape;
  readonly expertParallel?: boolean;
}

/** The options that tell one group from another, expert parallelism aside. */
const IDENTITY = ["wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr", "start_wd", "end_wd", "optimizer"];

/** Every dict under `value` that has this key, at any depth of chained optimizers. */
export function dictsWith(key: string, value: PyValue | undefined, depth = 0): PyDict[] {
  const entries = entriesOf(value);
  if (entries?.has(key)) return [entries];
  const children = depth < 4 ? [...(entries?.values() ?? itemsOf(value) ?? [])] : [];
  return children.flatMap((child) => dictsWith(key, child, depth + 1));
}

export function groupsIn(optimizer: PyValue | undefined): PyDict[] {
  return dictsWith("param_groups", optimizer)
    .flatMap((inner) => itemsOf(inner.get("param_groups")) ?? [])
    .flatMap((group) => (group instanceof Map ? [group] : []));
}

/** One group for each kind of parameter, whatever ranks and expert groups they came from. */
export function mergeGroups(groups: readonly PyDict[]): PyDict[] {
  const merged = new Map<string, PyDict>();
  for (const group of groups) {
    const identity = [...IDENTITY.map((key) => repr(group.get(key) ?? null)), group.has("betas")].join();
    const options = new Map([...group, ...(merged.get(identity) ?? [])]);
    options.delete("params");
    if (options.has("is_expert_parallel")) options.set("is_expert_parallel", false);
    merged.set(identity, options);
  }
  return [...merged.values()];
}

/** Tells the groups of a matrix optimizer such as Muon from those of the Adam that goes with it. */
export function matrixGroupTest(groups: readonly PyDict[]): (group: PyDict) => boolean {
  const key = groups.some((group) => group.has("optimizer")) ? "optimizer" : "betas";
  return groups.some((group) => group.has(key)) ? (group) => !group.has(key) : () => false;
}

export function isDecayed({ name, shape }: GroupMember, args: Args): boolean {
  if (args.flag("apply_wd_to_qk_layernorm") && /[qk]_layernorm\./.test(name)) return true;
  return shape.length !== 1 && !name.endsWith(".bias");
}

/** The members of each of `groups`, in the order given. */
export function assignToGroups<M extends GroupMember>(
  members: readonly M[],
  groups: readonly PyDict[],
  args: Args,
): M[][] {
  const isForMatrices = matrixGroupTest(groups);
  const decoupledRate = args.number("decoupled_lr");
  const isDecoupled = (group: PyDict): boolean =>
    group.get("is_decoupled_lr") === true ||
    (decoupledRate !== undefined && numberOf(group.get("max_lr")) === decoupledRate);
  const assigned = new Map(groups.map((group) => [group, [] as M[]]));
  for (const member of members) {
    const tests = [
      (group: PyDict) => isForMatrices(group) === (member.shape.length === 2 && !isVocabulary(member.name)),
      (group: PyDict) => (group.get("is_expert_parallel") === true) === (member.expertParallel === true),
      (group: PyDict) => (numberOf(group.get("wd_mult")) !== 0) === isDecayed(member, args),
      (group: PyDict) => isDecoupled(group) === isVocabulary(member.name),
    ];
    // A test that no group passes is skipped: this job does not make that distinction.
    const [group] = tests.reduce((left, test) => (left.some(test) ? left.filter(test) : left), groups);
    assigned.get(group)?.push(member);
  }
  return [...assigned.values()];
}
