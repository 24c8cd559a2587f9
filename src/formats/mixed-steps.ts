// A save over an old step that only some ranks finished. Readers meet it as well as `verify`.
import { type ErrorDetails, RestitchError } from "../errors.ts";

const OPENING = "the files are from mixed steps: ";

export function mixedSteps(evidence: string, details: ErrorDetails = {}): RestitchError {
  const hint = "A save over an older one did not finish on every rank; use another step";
  return new RestitchError("damaged", OPENING + evidence, { ...details, hint });
}

/** For ranks' files that disagree on something other than the step. */
export function mixedSaves(reason: string, details: ErrorDetails = {}): RestitchError {
  return new RestitchError("damaged", reason, { ...details, hint: "Files from different saves may be mixed" });
}

export function showsMixedSteps({ reason }: RestitchError): boolean {
  return reason.startsWith(OPENING);
}
