// Validates rules, from a file or from a caller, and says where a fault is.
import * as v from "valibot";
import { isMap, isNode, isScalar, LineCounter } from "yaml";
import { RestitchError } from "../errors.ts";
import { isJsonObject } from "../storage/json.ts";
import { parseYaml } from "../storage/yaml.ts";
import { FLOAT_DTYPES } from "../tensor/dtype.ts";
import { type CompiledRule, compileRule, type RuleVerb, VERBS } from "./compile.ts";
import type { Rule } from "./rule.ts";

const integer = (least: number, what: string): v.GenericSchema<number> =>
  v.pipe(v.number(what), v.safeInteger(what), v.minValue(least, what));
const list = <T>(item: v.GenericSchema<T>): v.GenericSchema<T[]> => v.array(item, "a list");

const name = v.pipe(v.string("a name, in quotes if it begins with * or {"), v.nonEmpty("a name"));
const names = v.union([name, v.pipe(list(name), v.minLength(2, "two names or more"))], "a name or a list of names");
const positive = integer(1, "a whole number from 1");
const natural = integer(0, "a whole number from 0");
const axis = v.optional(integer(Number.MIN_SAFE_INTEGER, "a whole number"));
const count = v.optional(positive);
const shape = v.pipe(
  list(integer(-1, "a length, or -1")),
  v.check((lengths) => lengths.indexOf(-1) === lengths.lastIndexOf(-1), "a shape with one -1 at most"),
);
const order = v.pipe(
  list(natural),
  v.check((axes) => axes.every((_, each) => axes.includes(each)), "a list of each axis once"),
);
const dtype = v.picklist(FLOAT_DTYPES, `one of ${FLOAT_DTYPES.join(", ")}`);
const to = v.optional(name);
const parts = { axis, count, groups: count, sizes: v.optional(v.pipe(list(positive), v.nonEmpty("some sizes"))) };

const FIELDS: Record<RuleVerb, v.ObjectEntries> = {
  rename: { rename: name, to: name },
  copy: { copy: name, to: name },
  drop: { drop: name },
  concat: { concat: names, to: name, ...parts },
  split: { split: name, to: names, ...parts },
  stack: { stack: names, to: name, axis, count },
  unstack: { unstack: name, to: names, axis, count },
  transpose: { transpose: name, to, order: v.optional(order) },
  reshape: { reshape: name, to, shape, was: v.optional(shape) },
  pad: { pad: name, to, axis, length: v.optional(natural), multiple: count, was: v.optional(natural) },
  trim: { trim: name, to, axis, length: natural, was: v.optional(natural) },
  cast: { cast: name, to, dtype, was: v.optional(dtype) },
  add: { add: name, to, value: v.pipe(v.number("a number"), v.finite("a number")) },
};

const FILE_FIELDS = {
  version: v.optional(v.literal(1, "1, the only version that this release reads")),
  rules: v.pipe(list(v.unknown()), v.nonEmpty("one rule or more")),
};

/** Names the place of a value, given the keys and indexes that lead to it. */
type Locator = (...path: (string | number)[]) => string;

function validate(subject: string, fields: v.ObjectEntries, value: object, where: Locator): void {
  const unknown = Object.keys(value).find((key) => !Object.hasOwn(fields, key));
  if (unknown !== undefined) {
    const hint = `It takes ${Object.keys(fields).join(", ")}`;
    throw new RestitchError("invalid", `${subject} takes no ${JSON.stringify(unknown)}`, {
      file: where(unknown),
      hint,
    });
  }
  const [issue] = v.safeParse(v.object(fields), value, { abortEarly: true }).issues ?? [];
  if (!issue) return;
  const path = issue.path?.map(({ key }) => key as string | number) ?? [];
  const reason =
    issue.input === undefined
      ? `${subject} needs ${path[0]}`
      : `${path[0]} must be ${issue.message}, not ${typeof issue.input === "number" ? issue.input : JSON.stringify(issue.input)}`;
  throw new RestitchError("invalid", reason, { file: where(...path) });
}

/** Checks rules that came from outside. */
export function checkRules(rules: unknown, where: Locator = (index) => `rules[${index}]`): CompiledRule[] {
  if (!Array.isArray(rules)) throw new RestitchError("invalid", "rules must be a path or a list");
  return rules.map((rule: unknown, index) => {
    const verbs = isJsonObject(rule) ? VERBS.filter((verb) => verb in rule) : [];
    if (verbs.length !== 1) {
      const reason = verbs.length === 0 ? "this rule has no verb" : `this rule has both ${verbs.join(" and ")}`;
      throw new RestitchError("invalid", reason, { file: where(index), hint: `Give it one of ${VERBS.join(", ")}` });
    }
    const fields = { ...FIELDS[verbs[0]], optional: v.optional(v.boolean("true or false")) };
    validate(verbs[0], fields, rule as object, (...path) => where(index, ...path));
    return compileRule(rule as Rule, where(index));
  });
}

/** Reads YAML, and so JSON too: `{ version, rules }`, or the list alone. */
export function parseRules(text: string, file: string): CompiledRule[] {
  const lineCounter = new LineCounter();
  const document = parseYaml(text, file, { lineCounter, prettyErrors: false });
  const at = (offset = 0): string => `${file}:${lineCounter.linePos(offset).line}`;
  const where: Locator = (...path) => {
    const parent = document.getIn(path.slice(0, -1), true);
    const pair = isMap(parent) && parent.items.find(({ key }) => isScalar(key) && key.value === path.at(-1));
    const node = pair ? pair.key : document.getIn(path, true);
    return isNode(node) || path.length === 0 ? at(isNode(node) ? node.range?.[0] : 0) : where(...path.slice(0, -1));
  };
  const hint = "In YAML, a name needs quotes if it begins with * or {, or has braces and stands inside [ ] or { }";
  const [fault] = document.errors;
  if (fault) throw new RestitchError("invalid", fault.message, { file: at(fault.pos[0]), hint });
  let content: unknown;
  try {
    content = document.toJS();
  } catch (cause) {
    const alias = /[:,[-]\s*\*/.exec(text);
    throw new RestitchError("invalid", (cause as Error).message, { file: alias ? at(alias.index) : file, hint, cause });
  }
  if (Array.isArray(content) && content.length > 0) return checkRules(content, where);
  if (!isJsonObject(content)) throw new RestitchError("invalid", "it holds no rules", { file });
  validate("a rule file", FILE_FIELDS, content, where);
  return checkRules(content.rules, (...path) => where("rules", ...path));
}
