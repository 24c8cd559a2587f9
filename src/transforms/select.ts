// Chooses entries by name, and strips a prefix from their names.

import { RestitchError } from "../errors.ts";
import { withoutWrappers } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { type Entry, isTensorEntry, pathWithout, withRole } from "../state/entry.ts";
import { globMatcher, matching } from "../state/patterns.ts";
import type { Report } from "../state/report.ts";
import { isWeight, reasonNotWeight, withRoles } from "../state/roles.ts";
import { findScales } from "../state/scales.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { isForeignTensor } from "../state/tensors-only.ts";
import { isFloat, isNarrowFloat } from "../tensor/dtype.ts";

/** Which tensors and objects to take. A pattern is a glob over the whole name, in which `*` also matches dots. */
export interface Selection {
  /** Take only what matches one of these. */
  include?: readonly string[];
  /** Leave out what matches one of these. */
  exclude?: readonly string[];
  /** Take the model's weights, and no optimizer or other state. */
  weightsOnly?: boolean;
}

/** Where there is no optimizer state, every floating tensor counts as a weight. */
export function weightTest(entries: readonly Entry[]): (entry: Entry) => boolean {
  if (entries.some(({ role }) => role?.kind === "optimizer")) return isWeight;
  return (entry) =>
    isWeight(entry) || (isTensorEntry(entry) && (isFloat(entry.value.dtype) || isNarrowFloat(entry.value.dtype)));
}

/** Notes on each weight whether it has optimizer state, before a selection drops that. */
export function withTrainedMarked(snapshot: Snapshot): Snapshot {
  const trained = new Set(
    snapshot.entries.map(({ role }) => role?.kind === "optimizer" && role.parameter && withoutWrappers(role.parameter)),
  );
  const entries = snapshot.entries.map((entry) => {
    if (entry.role?.kind !== "weight") return entry;
    const { kind, parameter } = entry.role;
    return withRole(entry, { kind, parameter, hasOptimizerState: trained.has(withoutWrappers(parameter)) });
  });
  return { ...snapshot, entries };
}

export function select(
  snapshot: Snapshot,
  { include = [], exclude = [], weightsOnly, dequantize }: Selection & { dequantize?: boolean },
  report: Report,
  needed: readonly string[] = [],
): Snapshot {
  const included = new Set(
    include.length > 0 ? matching(snapshot.entries, include, snapshot.origin) : snapshot.entries,
  );
  // Float8 values mean nothing without their scales.
  const scales = findScales(snapshot.entries);
  for (const { name } of included) {
    const scale = scales.get(name);
    if (scale) included.add(scale);
  }
  const excluders = exclude.map(globMatcher);
  for (const [index, matches] of excluders.entries()) {
    if (!snapshot.entries.some(({ name }) => matches(name)))
      report.warn(`${option("exclude", [exclude[index]])} matches no name`);
  }
  let entries = report.keep(snapshot.entries, (entry) =>
    included.has(entry) ? excluders.some((matches) => matches(entry.name)) && "excluded" : "not included",
  );
  const kept = new Set(scales.size > 0 ? entries : []);
  const unscaled = [...kept].find(({ name }) => scales.has(name) && !kept.has(scales.get(name) as Entry));
  if (unscaled && !dequantize) {
    const hint = `Keep the scale, or apply it with ${option("dequantize")}`;
    const details = { file: snapshot.origin, tensor: unscaled.name, hint };
    report.refuseUnlessAllowed("misfit", "its scale is excluded, and float8 values mean nothing without it", details);
  }
  // With the model left out, what was chosen instead (its moving average, say) is the model.
  if (!entries.some(isWeight))
    entries = withRoles(entries.map((it) => (it.role?.kind === "other" ? { ...it, role: undefined } : it)));
  if (weightsOnly) {
    const counts = weightTest(snapshot.entries);
    const stays = (entry: Entry): boolean =>
      counts(entry) || needed.includes(entry.name) || isForeignTensor(entry.value);
    entries = report.keep(entries, (entry) => !stays(entry) && reasonNotWeight(entry));
  }
  if (entries.length === 0)
    throw new RestitchError("invalid", "the selection leaves nothing to write", { file: snapshot.origin });
  return { ...snapshot, entries };
}

/** Removes `prefix` from the names that begin with it. Its last dot may be left off. */
export function stripPrefix(snapshot: Snapshot, prefix: string): Snapshot {
  const dotted = `${prefix}.`;
  const found = snapshot.entries.some(({ name }) => name.startsWith(dotted)) ? dotted : prefix;
  if (!snapshot.entries.some(({ name }) => name.startsWith(found))) {
    throw new RestitchError("not-found", `no name begins with ${JSON.stringify(prefix)}`, { file: snapshot.origin });
  }
  const entries = snapshot.entries.map((entry): Entry => {
    if (!entry.name.startsWith(found)) return entry;
    const name = entry.name.slice(found.length);
    const cutsParameter = entry.role?.kind === "weight" && entry.role.parameter.length > name.length;
    const role = cutsParameter ? { ...entry.role, parameter: name } : entry.role;
    return { ...entry, name, path: pathWithout(entry.path, found.length), role };
  });
  return { ...snapshot, entries, tree: undefined };
}
