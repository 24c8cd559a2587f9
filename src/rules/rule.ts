import type { FloatDType } from "../tensor/dtype.ts";

/** How a joined tensor is made of its parts. */
export interface RuleParts {
  /** The axis along which the parts lie; a negative one counts from the last. The default is 0. */
  axis?: number;
  /** The parts' lengths, or their proportions. Without it, a split makes equal parts. */
  sizes?: readonly number[];
  /** How many equal parts there are, where one pattern numbers them. */
  count?: number;
  /** Interleaves the parts: the joined tensor is this many blocks, each with a slice of every part. */
  groups?: number;
}

/**
 * One change to tensors: a verb whose value is a name pattern, and its settings. In a pattern `*` is any text,
 * `{n}` is text without a dot, `{n+1}` a shifted number and `{q,k}` a choice; `to` may repeat each. `was` states
 * what a rule starts from, so that it can be checked and reversed. A rule that matches nothing is an error, unless
 * it is `optional`.
 */
export type Rule = { optional?: boolean } & (
  | { rename: string; to: string }
  | { copy: string; to: string }
  | { drop: string }
  | ({ concat: string | readonly string[]; to: string } & RuleParts)
  | ({ split: string; to: string | readonly string[] } & RuleParts)
  | { stack: string | readonly string[]; to: string; axis?: number; count?: number }
  | { unstack: string; to: string | readonly string[]; axis?: number; count?: number }
  | { transpose: string; to?: string; order?: readonly number[] }
  | { reshape: string; to?: string; shape: readonly number[]; was?: readonly number[] }
  | { pad: string; to?: string; axis?: number; length?: number; multiple?: number; was?: number }
  | { trim: string; to?: string; axis?: number; length: number; was?: number }
  | { cast: string; to?: string; dtype: FloatDType; was?: FloatDType }
  | { add: string; to?: string; value: number }
);

/** Rules to run on a checkpoint's tensors. */
export interface RuleOptions {
  /** A YAML or JSON file of rules, or the rules themselves. They run in order, and optimizer state follows its weight. */
  rules?: string | readonly Rule[];
  /** Run the rules backwards, last first. */
  reverse?: boolean;
}
