import { examine } from "../../engine/execute.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { openContainers } from "../../engine/unpack.ts";
import { type Entry, isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { Place } from "../../storage/place.ts";
import type { Storage } from "../../storage/storage.ts";
import { Findings, findingAsError } from "./findings.ts";
import { learnedTest } from "./learned.ts";
import { findPlaceholders } from "./placeholders.ts";
import { hasReplicas, ReplicaCheck } from "./replicas.ts";
import { findMixedSteps } from "./steps.ts";

/** Norms, biases and routers are under this. */
const SMALL_REPLICA_BYTES = 2 ** 18;

/**
 * Throws the damage that shows at almost no cost, and that copying `wanted` would not meet: placeholders, replicas
 * that differ, and mixed steps. Returns warnings.
 */
export async function refuseEvidentDamage(
  { entries, origin }: Snapshot,
  wanted: readonly Entry[],
  storage: Storage,
  options: ReadOptions,
): Promise<string[]> {
  const findings = new Findings(origin);
  findPlaceholders(wanted, findings);
  await findMixedSteps(entries, new Place(storage, origin), findings, options);
  const replicated = wanted.filter(isTensorEntry).filter(hasReplicas);
  if (replicated.length > 0) {
    await openContainers(replicated.map(({ value }) => value));
    const replicas = new ReplicaCheck(replicated, SMALL_REPLICA_BYTES);
    await examine({ ...options, checkShare: 1, probes: replicas.probes });
    replicas.report(findings, learnedTest(entries));
  }
  if (findings.found.length === 0) return [...findings.warnings];
  throw findingAsError(findings.found[0], "`restitch verify` lists all damage, and --no-check goes on regardless");
}
