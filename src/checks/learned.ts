import type { Entry } from "../state/entry.ts";

const PARAMETER_NAME = /(^|[._])(weight|bias|kernel|w)\d*$|_proj$|\.[wb]_\d+$/;
/** Attention masks and a router's load balance are buffers with a parameter's name. */
const BUFFER_NAME = /(attn|attention|mask|masked|causal|alibi|expert|correction)[._]bias$/;

/**
 * Tells parameters and their optimizer state from buffers and other state. Only the former must be finite and the
 * same on every rank. Checkpoints do not record which is which, so where in doubt it says no.
 */
export function learnedTest(entries: readonly Entry[]): (entry: Entry) => boolean {
  const optimized = new Set(entries.map(({ role }) => (role?.kind === "optimizer" ? role.parameter : undefined)));
  return ({ role }) => {
    if (role?.kind !== "weight") return role?.kind === "optimizer" && role.parameter !== undefined;
    return optimized.has(role.parameter) || (PARAMETER_NAME.test(role.parameter) && !BUFFER_NAME.test(role.parameter));
  };
}
