import { RestitchError } from "../errors.ts";
import { showsMixedSteps } from "../formats/mixed-steps.ts";
import { type Box, formatBox } from "../tensor/box.ts";

/**
 * What kind of damage a finding is.
 *
 * - `unreadable`: a file is missing, cut short or malformed.
 * - `coverage`: the stored pieces of a tensor leave a gap, or overlap.
 * - `checksum`: stored bytes do not match their recorded CRC or hash.
 * - `replicas`: two copies of the same elements differ.
 * - `masters`: a float32 master, rounded, is not its weight.
 * - `mixed-steps`: the files come from saves of different steps.
 * - `placeholder`: a weight was saved without its values.
 * - `param-groups`: a parameter has optimizer state, and is in none of the optimizer's groups.
 * - `stale-weights`: a folder holds a model's weights in two forms, which differ.
 * - `tracker`: a run folder's tracker is unreadable, or names a step that is not complete.
 * - `non-finite`: a NaN or an infinity.
 */
export type FindingKind =
  | "unreadable"
  | "coverage"
  | "checksum"
  | "replicas"
  | "masters"
  | "mixed-steps"
  | "placeholder"
  | "param-groups"
  | "stale-weights"
  | "tracker"
  | "non-finite";

/** One piece of damage. */
export interface Finding {
  /** What kind of damage it is. */
  readonly kind: FindingKind;
  /** What is wrong, without the file, the tensor or the region. */
  readonly reason: string;
  /** The file or folder at fault. */
  readonly file: string;
  /** The tensor or object that is affected. */
  readonly tensor?: string;
  /** The elements that are affected. */
  readonly region?: Box;
  /** A likely cause, or what to try. */
  readonly hint?: string;
}

/** What the checks have to say. Several views of one checkpoint meet the same damage, which is kept once. */
export class Findings {
  readonly found: Finding[] = [];
  /** Oddities that a sound checkpoint can have too. */
  readonly warnings = new Set<string>();
  readonly unchecked = new Set<string>();
  /** How many stored bytes were held against a recorded CRC. */
  checksummedBytes = 0;
  readonly #origin: string;
  readonly #seen = new Set<string>();
  readonly #causes = new Set<string>();

  constructor(origin: string) {
    this.#origin = origin;
  }

  add({ kind, reason, file = this.#origin, tensor, region, hint }: Omit<Finding, "file"> & { file?: string }): void {
    const box = region && { offset: region.offset, size: region.size };
    const finding = { kind, reason, file, tensor, region: box, hint };
    const key = JSON.stringify(finding);
    if (!this.#seen.has(key)) this.found.push(finding);
    this.#seen.add(key);
    this.#causes.add(`${file}\0${reason}`);
  }

  addError(kind: FindingKind, error: RestitchError, tensor = error.tensor, region?: Box): void {
    const { reason, file, hint } = error;
    this.add({ kind: showsMixedSteps(error) ? "mixed-steps" : kind, reason, file, tensor, region, hint });
  }

  /** Whether this was reported already, under any tensor's name. */
  has({ file = this.#origin, reason }: RestitchError): boolean {
    return this.#causes.has(`${file}\0${reason}`);
  }

  /** Takes an error that shows damage, and throws any other. */
  catch(error: unknown, kind: FindingKind = "unreadable"): void {
    if (!isDamage(error)) throw error;
    if (!this.has(error)) this.addError(kind, error);
  }
}

/** For a job that stops at the damage. */
export function findingAsError({ reason, region, file, tensor, hint }: Finding, advice?: string): RestitchError {
  const placed = region?.size.length ? `in ${formatBox(region)}, ${reason}` : reason;
  return new RestitchError("damaged", placed, { file, tensor, hint: [hint, advice].filter(Boolean).join(". ") });
}

export function isDamage(error: unknown): error is RestitchError {
  return error instanceof RestitchError && (error.code === "damaged" || error.code === "not-found");
}
