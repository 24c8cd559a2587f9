import { examples } from "../collections.ts";
import { type ErrorRecord, RestitchError, toErrorRecord, withDetails } from "../errors.ts";

/** What the calls on a broken group throw. Often another rank's own error is the real cause. */
export class BrokenGroupError extends RestitchError {
  constructor({ code, reason, ...details }: ErrorRecord) {
    super(code, reason, details);
  }
}

/** Any thrown value as plain data. */
export function recordOf(error: unknown): ErrorRecord {
  return toErrorRecord(withDetails(error, {}));
}

/** Says that `what` failed on `ranks`, and keeps the code, file and tensor of `first`, the first rank's error. */
export function failedOn(what: string, ranks: readonly number[], first: ErrorRecord): ErrorRecord {
  if (ranks.length === 1) return { ...first, reason: `${what} failed on rank ${ranks[0]}: ${first.reason}` };
  return { ...first, reason: `${what} failed on ranks ${examples(ranks, 8)}; on rank ${ranks[0]}: ${first.reason}` };
}

/** Two ranks, each with the call it made, that disagree. Worded the same whichever of them notices. */
export function mismatch(...calls: [rank: number, operation: string][]): ErrorRecord {
  const said = calls.sort(([a], [b]) => a - b).map(([rank, operation]) => `rank ${rank} called ${operation}`);
  const hint = "Every rank must make the same calls in the same order";
  return { code: "invalid", reason: said.join(" while "), hint };
}

export function leftEarly(rank: number, operation: string): ErrorRecord {
  const reason = `rank ${rank} closed the group before ${operation}`;
  return { code: "io", reason, hint: "If that rank failed, its own error says why" };
}

export function timedOut(operation: string, milliseconds: number, rank: number, awaited: number): ErrorRecord {
  const reason = `${operation} timed out after ${milliseconds / 1000} s, with rank ${rank} waiting for rank ${awaited}`;
  return { code: "timeout", reason, hint: "If the ranks are only slow, raise the group's timeout" };
}
