// Every check that reads tensors, in one pass of the engine.
import { reachableFrom } from "../encodings/pickle/values.ts";
import { type ExecuteOptions, examine } from "../engine/execute.ts";
import type { Slot } from "../engine/plan.ts";
import { openContainers } from "../engine/unpack.ts";
import type { RestitchError } from "../errors.ts";
import { type Entry, isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Tensor } from "../tensor/tensor.ts";
import { StoredRanges } from "./checksums.ts";
import type { Findings } from "./findings.ts";
import { learnedTest } from "./learned.ts";
import { isMaster, MasterCheck } from "./masters.ts";
import { wholeEntries } from "./pieces.ts";
import { ReplicaCheck } from "./replicas.ts";
import { checkCoverage, checkPieces } from "./structure.ts";
import { NonFiniteCheck } from "./values.ts";

/** Each tensor, those inside objects included. */
function slotsOf(entries: readonly Entry[]): Slot[] {
  return entries.flatMap(({ name, value }) =>
    (value instanceof Tensor ? [value] : [...reachableFrom(value)])
      .filter((inner) => inner instanceof Tensor)
      .map((tensor) => ({ name, tensor })),
  );
}

/** A part that the reader could not make sense of is damage, unless it only uses a feature that is not read. */
function noteRefusal(error: RestitchError, findings: Findings): void {
  findings.warnings.delete(error.message);
  if (error.code === "damaged" || error.code === "not-found") findings.catch(error);
  else findings.unchecked.add(error.reason);
}

/** `others` are further views of the checkpoint's files, which add only what the logical view does not show. */
export async function checkContent(
  logical: Snapshot | undefined,
  others: readonly Snapshot[],
  findings: Findings,
  { values, ...options }: ExecuteOptions & { values?: boolean },
): Promise<StoredRanges> {
  const ranges = new StoredRanges();
  for (const view of logical ? [logical, ...others] : others) {
    const slots = slotsOf(view.entries);
    await openContainers(slots.map(({ tensor }) => tensor));
    for (const { name, damage } of view.entries) {
      if (damage && (view === logical || !findings.has(damage))) findings.addError("unreadable", damage, name);
    }
    for (const slot of slots) {
      checkPieces(slot, findings, { onlyNew: view !== logical });
      if (view === logical) checkCoverage(slot, findings);
      ranges.add(slot);
    }
  }

  for (const check of logical?.checks ?? []) {
    if (check.equal) await openContainers(check.equal);
    else noteRefusal(check.failure(""), findings);
  }

  const tensors = logical?.entries.filter(isTensorEntry) ?? [];
  const whole = values || tensors.some(isMaster) ? wholeEntries(tensors) : [];
  const replicas = new ReplicaCheck(tensors);
  const masters = new MasterCheck(whole, logical?.checks);
  const scans = new NonFiniteCheck(values ? whole : []);
  const probes = [...replicas.probes, ...masters.probes, ...scans.probes];
  await examine({ ...options, probes, alsoCheck: ranges.slots, checkShare: 0, onDamage: ranges.onDamage }).catch(
    (error) => {
      findings.catch(error);
      findings.unchecked.add(`reading stopped at damage in ${error.file}, so there may be more`);
    },
  );

  const isLearned = learnedTest(logical?.entries ?? []);
  ranges.report(findings);
  replicas.report(findings, isLearned);
  masters.report(findings);
  scans.report(findings, isLearned);
  return ranges;
}
