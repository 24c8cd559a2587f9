import type { PyValue } from "../encodings/pickle/values.ts";
import { type ErrorDetails, RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type AllowKind, assertAllowKinds } from "./allow.ts";
import { type Entry, isTensorEntry } from "./entry.ts";

/** Something of the source that the output does not hold. */
export interface Omission {
  /** Its name in the source, or its path there if it is a file. */
  readonly name: string;
  readonly kind: "tensor" | "object" | "file";
  readonly reason: string;
}

/** What a job tells its user, besides its result. */
export class Report {
  readonly omitted: Omission[] = [];
  /** What the entries among them held. */
  readonly omittedValues: PyValue[] = [];
  readonly warnings: string[] = [];
  readonly allowed: readonly AllowKind[];

  constructor(allowed: readonly AllowKind[] = []) {
    assertAllowKinds(allowed);
    this.allowed = allowed;
  }

  /** For an output that would be wrong or lose something. If the user asked for that kind, it is only a warning. */
  refuseUnlessAllowed(kind: AllowKind, reason: string, details: ErrorDetails = {}): void {
    if (!this.allowed.includes(kind)) {
      const hint = [details.hint, `To go on all the same, pass ${option("allow", [kind])}`].filter(Boolean).join(". ");
      throw new RestitchError("invalid", reason, { ...details, hint });
    }
    this.warn(details.tensor === undefined ? reason : `${JSON.stringify(details.tensor)}: ${reason}`);
  }

  omit(entry: Entry, reason: string): void {
    this.omittedValues.push(entry.value);
    this.omitted.push({ name: entry.name, kind: isTensorEntry(entry) ? "tensor" : "object", reason });
  }

  omitFile(name: string, reason: string): void {
    this.omitted.push({ name, kind: "file", reason });
  }

  /** The entries for which `reasonToOmit` gives no reason. */
  keep<T extends Entry>(entries: readonly T[], reasonToOmit: (entry: T) => string | undefined | false): T[] {
    return entries.filter((entry) => {
      const reason = reasonToOmit(entry);
      if (reason) this.omit(entry, reason);
      return !reason;
    });
  }

  warn(message: string): void {
    if (!this.warnings.includes(message)) this.warnings.push(message);
  }
}
