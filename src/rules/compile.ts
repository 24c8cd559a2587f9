// Rules in the one form that is run, forwards or backwards.
import { RestitchError, withDetails } from "../errors.ts";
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
} as const;

export type RuleVerb = keyof typeof OPPOSITES;
export const VERBS = Object.keys(OPPOSITES) as RuleVerb[];

export interface Settings extends Readonly<RuleParts> {
  readonly order?: readonly number[];
  readonly shape?: readonly number[];
  readonly length?: number;
  readonly multiple?: number;
  readonly dtype?: FloatDType;
  readonly was?: number | readonly number[] | FloatDType;
}

export interface Step extends Settings {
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

export const joins = ({ verb }: Step): boolean => verb === "concat" || verb === "stack";
const cuts = ({ verb }: Step): boolean => verb === "split" || verb === "unstack";

export function stepOf(rule: Rule, where?: string): Step {
  const verb = VERBS.find((each) => each in rule) as RuleVerb;
  const patterns = rule as unknown as Record<string, string | string[] | undefined>;
  try {
    const [from, to] = [patterns[verb], patterns.to ?? patterns[verb]].map((side) =>
      [side as string | string[]].flat().map((text) => new Template(text)),
    );
    return checked({ ...(rule as Settings), optional: rule.optional, verb, from, to, where });
  } catch (error) {
    throw withDetails(error, { file: where });
  }
}

export function stepsOf(rules: readonly Rule[]): Step[] {
  return rules.map((rule) => stepOf(rule));
}

function checked(step: Step): Step {
  const { verb, from, to, sizes, count, length, multiple } = step;
  const [parts, [whole]] = joins(step) ? [from, to] : [to, from];
  let index: string | undefined;
  if ((joins(step) || cuts(step)) && parts.length === 1) {
    const free = [...parts[0].keys].filter((key) => !whole.keys.has(key));
    if (free.length !== 1 || !/^\w+$/.test(free[0])) {
      const hint = 'List the parts, or number them with one capture that the whole lacks, as in "experts.{e}.weight"';
      throw new RestitchError("invalid", `${JSON.stringify(parts[0].text)} does not name several parts`, { hint });
    }
    index = free[0];
  }
  for (const source of from) {
    for (const target of joins(step) ? [...to, ...from] : to) {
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
  return { ...step, index };
}

/** The steps that undo these. A step that loses anything, or does not say what it started from, is refused. */
export function reversed(steps: readonly Step[]): Step[] {
  return steps.toReversed().map((step) => {
    try {
      return checked(opposite(step));
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      const reason = `${step.verb} cannot run in reverse: ${error.reason}`;
      throw new RestitchError("invalid", reason, { file: step.where, hint: error.hint });
    }
  });
}

function opposite(step: Step): Step {
  const { verb, from, to, sizes, count, order, was } = step;
  const undo = verb === "merge" ? "copy" : OPPOSITES[verb];
  if (!undo) throw new RestitchError("invalid", "what it removes is lost");
  const back: Step = { ...step, verb: undo, from: to, to: from };
  if (verb === "concat" && !sizes && !count) {
    const hint = step.index
      ? "Add count or sizes"
      : `Add sizes, such as [${from.map(() => 1).join(", ")}] for equal parts`;
    throw new RestitchError("invalid", "it does not say how long the parts are", { hint });
  }
  if (verb === "split" && !sizes && !count) return { ...back, count: to.length };
  if (verb === "transpose") return { ...back, order: order?.map((_, axis) => order.indexOf(axis)) };
  if (verb !== "reshape" && verb !== "pad" && verb !== "cast") return back;

  if (was === undefined) throw new RestitchError("invalid", "it does not say what it starts from", { hint: "Add was" });
  if (typeof was === "number") return { ...back, length: was, was: paddedLength(step, was) };
  if (typeof was === "object") return { ...back, shape: was, was: step.shape };
  if (itemSize(was) >= itemSize(step.dtype as FloatDType)) {
    throw new RestitchError("invalid", `${step.dtype} does not hold every ${was} value`);
  }
  return { ...back, dtype: was, was: step.dtype };
}

export function paddedLength({ length, multiple = 1 }: Settings, from: number): number {
  return length ?? Math.ceil(from / multiple) * multiple;
}
