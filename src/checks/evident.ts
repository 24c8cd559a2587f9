import { examine } from "../engine/execute.ts";
import type { ReadOptions } from "../engine/read.ts";
import { openContainers } from "../engine/unpack.ts";
import { type Entry, isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { Place } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import { openFiles, sideStateFiles } from "./files.ts";
import { Findings, findingAsError } from "./findings.ts";
import { learnedTest } from "./learned.ts";
import { checkManifest } from "./manifest.ts";
import { isMaster, MasterCheck } from "./masters.ts";
import { findMixedSteps, isRankFile } from "./mixed-steps.ts";
import { wholeEntries } from "./pieces.ts";
import { findPlaceholders } from "./placeholders.ts";
import { hasReplicas, ReplicaCheck } from "./replicas.ts";

/** Norms, biases and routers are under this, and reading them twice costs nothing. */
const SMALL_BYTES = 2 ** 18;

/**
 * Throws the damage that shows at almost no cost, and that copying `wanted` would not meet: placeholders, mixed steps,
 * replicas whose CRCs differ, and whatever small tensors and small files give away. Returns warnings.
 */
export async function refuseEvidentDamage(
  snapshot: Snapshot,
  wanted: readonly Entry[],
  storage: Storage,
  options: ReadOptions,
): Promise<string[]> {
  const { entries, origin, format, checks } = snapshot;
  const findings = new Findings(origin);
  const folder = new Place(storage, origin);
  findPlaceholders(wanted, findings);
  // Damage to a rank's own state is for a job that reads it to meet.
  const rankFiles = await openFiles(sideStateFiles(snapshot).filter(isRankFile), storage, new Findings(origin));
  await findMixedSteps(snapshot, rankFiles, folder, findings, options);
  if (format === "megatron") await checkManifest(folder, findings, options, SMALL_BYTES);

  const tensors = wanted.filter(isTensorEntry);
  const replicated = tensors.filter(hasReplicas);
  // A reader that brings its own checks has seen to the masters.
  const small = !checks && tensors.some(isMaster) ? tensors.filter(({ value }) => value.byteLength <= SMALL_BYTES) : [];
  await openContainers([...replicated, ...small].map(({ value }) => value));
  const [replicas, masters] = [new ReplicaCheck(replicated, SMALL_BYTES), new MasterCheck(wholeEntries(small))];
  const probes = [...replicas.probes, ...masters.probes];
  if (probes.length > 0) await examine({ ...options, checkShare: 1, probes });
  if (replicated.length > 0) replicas.report(findings, learnedTest(entries));
  masters.report(findings);

  if (findings.found.length === 0) return [...findings.warnings];
  throw findingAsError(findings.found[0], "`restitch verify` lists all damage, and --no-check goes on regardless");
}
