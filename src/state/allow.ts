import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";

/** The lossy outputs that are refused unless asked for. docs/guarantees.md says what each loses. */
export const ALLOW_KINDS = [
  "architecture",
  "misfit",
  "optimizer-settings",
  "overflow",
  "unloadable",
  "untransposed",
  "vocabulary-cut",
] as const;

/** A lossy output that a caller may ask for. */
export type AllowKind = (typeof ALLOW_KINDS)[number];

export function assertAllowKinds(kinds: readonly string[]): void {
  const unknown = kinds.find((kind) => !ALLOW_KINDS.includes(kind as AllowKind));
  if (unknown === undefined) return;
  throw new RestitchError("invalid", `${option("allow")} knows no kind ${JSON.stringify(unknown)}`, {
    hint: `Choose from ${ALLOW_KINDS.join(", ")}`,
  });
}
