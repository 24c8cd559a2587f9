// The checks that read tensors: stored checksums, replicas, masters, NaN and infinity.
import { examine } from "../engine/execute.ts";
import { openContainers } from "../engine/unpack.ts";
import { isTensorEntry, type TensorEntry } from "../state/entry.ts";
import { hasSurplus, type Tensor } from "../tensor/tensor.ts";
import { SMALL_BYTES, type Subject } from "./check.ts";
import { StoredRanges } from "./checksums.ts";
import type { Findings } from "./findings.ts";
import { learnedTest } from "./learned.ts";
import { isMaster, MasterCheck } from "./masters.ts";
import { readableEntries, slotsOf } from "./pieces.ts";
import { ReplicaCheck } from "./replicas.ts";
import { NonFiniteCheck } from "./values.ts";

/** One pass of the engine. Containers must be open. */
export async function checkAllContent(subject: Subject, findings: Findings): Promise<void> {
  const { snapshot, views, values, reading } = subject;
  const ranges = new StoredRanges();
  for (const { entries } of [snapshot, ...views]) for (const slot of slotsOf(entries)) ranges.add(slot);

  const { entries, checks = [] } = snapshot;
  await openContainers(checks.flatMap(({ equal }) => equal ?? []));
  const apart = values ? optimizerStateInSideFiles(subject) : [];
  const tensors = entries.filter(isTensorEntry);
  const readable = values || tensors.some(isMaster) ? readableEntries(tensors) : [];
  const replicas = new ReplicaCheck(tensors);
  const masters = new MasterCheck(readable, checks);
  const scans = new NonFiniteCheck([...(values ? readable : []), ...readableEntries(apart)]);
  const probes = [...replicas.probes, ...masters.probes, ...scans.probes];
  const job = { ...reading, probes, alsoCheck: ranges.slots, checkShare: 0, onDamage: ranges.onDamage };
  await examine(job).catch((error) => {
    findings.catch(error);
    findings.unchecked.add(`reading stopped at damage in ${error.file}, so there may be more`);
  });

  const isLearned = learnedTest(entries);
  ranges.report(findings);
  replicas.report(findings, isLearned);
  masters.report(findings);
  scans.report(findings, isLearned);
}

/** Such as a Trainer's `optimizer.pt`, which numbers its parameters and so cannot be joined to the weights. */
function optimizerStateInSideFiles({ snapshot, views }: Subject): TensorEntry[] {
  const sideFiles = new Set(Array.from(snapshot.sideFiles.values(), ({ name }) => name));
  return views
    .flatMap(({ origin, entries }) => (sideFiles.has(origin) ? entries.filter(isTensorEntry) : []))
    .filter(({ role }) => role?.kind === "optimizer");
}

/** What replicas' recorded CRCs and small tensors show. At "all-data", `checkAllContent` has compared them all. */
export async function compareSmallTensors(subject: Subject, findings: Findings): Promise<void> {
  const { snapshot, wanted, cost, reading } = subject;
  if (cost === "all-data") return;
  const isSmall = ({ byteLength }: Tensor): boolean => byteLength <= SMALL_BYTES;
  const tensors = (wanted ?? snapshot.entries).filter(isTensorEntry);
  const replicated = tensors.filter(({ value }) => hasSurplus(value));
  const small = !snapshot.checks && tensors.some(isMaster) ? tensors.filter(({ value }) => isSmall(value)) : [];
  // A job runs the reader's own checks itself, whatever their size.
  const checks = wanted ? [] : (snapshot.checks ?? []).filter(({ equal }) => equal?.every(isSmall));
  await openContainers(
    [...replicated, ...small].map(({ value }) => value).concat(checks.flatMap(({ equal }) => equal ?? [])),
  );
  const replicas = new ReplicaCheck(replicated, SMALL_BYTES);
  const masters = new MasterCheck(readableEntries(small), checks);
  const probes = [...replicas.probes, ...masters.probes];
  if (probes.length > 0) await examine({ ...reading, onProgress: undefined, probes });
  if (replicated.length > 0) replicas.report(findings, learnedTest(snapshot.entries));
  masters.report(findings);
}
