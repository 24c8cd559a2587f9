// Rules in the one form that is run, forwards or backwards.
import { errorsAbout, RestitchError } from "../errors.ts";
import { type FloatDType, itemSize } from "../tensor/dtype.ts";
import type { Rule, RuleParts } from "./rule.ts";
import { Template } from "./template.ts";

/** Each verb, and the one that undoes it. */
const OPPOSITES = {
  rename: "rename",
  copy: "merge",
  drop: undefined,
  concat: "split",
  split: "concat",
  stack: "unstack",
  unstack: "stack",
  transpose: "transpose",
  reshape: "reshape",
  pad: "trim",
  trim: undefined,
  cast: "cast",
  add: "add",
} as const;

export type RuleVerb = keyof typeof OPPOSITES;
export const VERBS = Object.keys(OPPOSITES) as RuleVerb[];

export interface Settings extends Readonly<RuleParts> {
  readonly order?: readonly number[];
  readonly shape?: readonly number[];
  readonly length?: number;
  readonly multiple?: number;
  readonly dtype?: FloatDType;
  readonly value?: number;
  readonly was?: number | readonly number[] | FloatDType;
}

export interface CompiledRule extends Settings {
  /** `merge` removes a copy, which must equal its original. */
  readonly verb: RuleVerb | "merge";
  readonly from: readonly Template[];
  readonly to: readonly Template[];
  /** The capture that numbers the parts, where one pattern stands for them all. */
  readonly index?: string;
  readonly optional?: boolean;
  /** Where it was written, for messages. */
  readonly where?: string;
}

export const joins = ({ verb }: CompiledRule): boolean => verb === "concat" || verb === "stack";
const cuts = ({ verb }: CompiledRule): boolean => verb === "split" || verb === "unstack";

export function compileRule(rule: Rule, where?: string): CompiledRule {
  const verb = VERBS.find((each) => each in rule) as RuleVerb;
  const patterns = rule as unknown as Record<string, string | string[] | undefined>;
  return errorsAbout({ file: where }, () => {
    const [from, to] = [patterns[verb], patterns.to ?? patterns[verb]].map((side) =>
      [side as string | string[]].flat().map((text) => new Template(text)),
    );
    return checked({ ...(rule as Settings), optional: rule.optional, verb, from, to, where });
  });
}

export function compileRules(rules: readonly Rule[]): CompiledRule[] {
  return rules.map((rule) => compileRule(rule));
}

/** Rules that need not match. */
export function compileOptional(rules: readonly Rule[]): CompiledRule[] {
  return rules.map((rule) => compileRule({ ...rule, optional: true }));
}

function checked(rule: CompiledRule): CompiledRule {
  const { verb, from, to, sizes, count, length, multiple } = rule;
  const [parts, [joined]] = joins(rule) ? [from, to] : [to, from];
  let index: string | undefined;
  if ((joins(rule) || cuts(rule)) && parts.length === 1) {
    const free = [...parts[0].keys].filter((key) => !joined.keys.has(key));
    if (free.length !== 1 || !/^\w+$/.test(free[0])) {
      const hint =
        'List the parts, or number them with one capture that the joined name lacks, as in "experts.{e}.weight"';
      throw new RestitchError("invalid", `${JSON.stringify(parts[0].text)} does not name several parts`, { hint });
    }
    index = free[0];
  }
  for (const source of from) {
    for (const target of joins(rule) ? [...to, ...from] : to) {
      const key = [...target.keys].find((each) => each !== index && !source.keys.has(each));
      if (key === undefined) continue;
      const lacked = `${JSON.stringify(source.text)} has no ${key[0] === "*" ? "*" : `{${key}}`}`;
      throw new RestitchError("invalid", `${lacked} to fill the one in ${JSON.stringify(target.text)}`);
    }
  }
  const counts = new Set([index ? undefined : parts.length, sizes?.length, count].filter((it) => it !== undefined));
  if (counts.size > 1) throw new RestitchError("invalid", `the parts number both ${[...counts].join(" and ")}`);
  if (verb === "split" && counts.size === 0) throw new RestitchError("invalid", "split needs count or sizes here");
  if (verb === "pad" && (length === undefined) === (multiple === undefined)) {
    throw new RestitchError("invalid", "pad needs either length or multiple");
  }
  return { ...rule, index };
}

/** The rules that undo these. A rule that loses anything, or does not say what it started from, is refused. */
export function reversed(rules: readonly CompiledRule[]): CompiledRule[] {
  return rules.toReversed().map((rule) => {
    try {
      return checked(opposite(rule));
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      const reason = `${rule.verb} cannot run in reverse: ${error.reason}`;
      throw new RestitchError("invalid", reason, { file: rule.where, hint: error.hint });
    }
  });
}

function opposite(rule: CompiledRule): CompiledRule {
  const { verb, from, to, sizes, count, order, was } = rule;
  const undo = verb === "merge" ? "copy" : OPPOSITES[verb];
  if (!undo) throw new RestitchError("invalid", "what it removes is lost");
  const back: CompiledRule = { ...rule, verb: undo, from: to, to: from };
  if (verb === "concat" && !sizes && !count) {
    const hint = rule.index
      ? "Add count or sizes"
      : `Add sizes, such as [${from.map(() => 1).join(", ")}] for equal parts`;
    throw new RestitchError("invalid", "it does not say how long the parts are", { hint });
  }
  if (verb === "split" && !sizes && !count) return { ...back, count: to.length };
  if (verb === "add") return { ...back, value: -(rule.value as number) };
  if (verb === "transpose") return { ...back, order: order?.map((_, axis) => order.indexOf(axis)) };
  if (verb !== "reshape" && verb !== "pad" && verb !== "cast") return back;

  if (was === undefined) throw new RestitchError("invalid", "it does not say what it starts from", { hint: "Add was" });
  if (typeof was === "number") return { ...back, length: was, was: paddedLength(rule, was) };
  if (typeof was === "object") return { ...back, shape: was, was: rule.shape };
  if (itemSize(was) >= itemSize(rule.dtype as FloatDType)) {
    throw new RestitchError("invalid", `${rule.dtype} does not hold every ${was} value`);
  }
  return { ...back, dtype: was, was: rule.dtype };
}

export function paddedLength({ length, multiple = 1 }: Settings, from: number): number {
  return length ?? Math.ceil(from / multiple) * multiple;
}
