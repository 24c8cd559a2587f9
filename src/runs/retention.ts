// Removes the old steps of a run folder, for `prune` and for the Checkpointer's `keep`.
import { assertPositiveIntegers, RestitchError } from "../errors.ts";
import { INDEX_FILES } from "../formats/registry.ts";
import type { Iteration } from "../formats/run-folder.ts";
import type { RunFolder } from "../formats/run-steps.ts";
import { removeAtomically } from "../storage/staging/staging.ts";
import { filesUnder } from "../storage/walk.ts";
import { linkedSteps, whyReserved } from "./in-use.ts";
import { findForeignFile, type StepFiles } from "./step-files.ts";
import { type ExplainedStep, folderOf, isNotUnderstood, type RunStep } from "./steps.ts";
import { type VerdictOptions, Verdicts } from "./verdicts.ts";

/** Which steps of a run to keep. The `release` step, the tracker's, and any later than the tracker's always stay. */
export interface Retention {
  /** Keep this many of the newest complete steps, and remove older ones. By default nothing is removed. */
  keep?: number;
  /** Also keep each step whose iteration is a multiple of this. */
  keepEvery?: number;
}

/** What `prune` did, or in a dry run would do. Both lists are oldest first. */
export interface PruneResult {
  /** The steps that are gone. */
  readonly removed: readonly RunStep[];
  /** The steps that stay, each with the reason. */
  readonly kept: readonly ExplainedStep[];
  /** The size of the removed steps together. */
  readonly bytes: number;
}

export interface RemovalOptions extends Retention, VerdictOptions {
  keep: number;
  /** The tracker's step, from which `keep` counts back. */
  current: Iteration | undefined;
  check?: boolean;
  dryRun?: boolean;
  sync?: boolean;
}

/** An incomplete step that changed more recently than this may still have a writer. */
const QUIET_MS = 3_600_000;

export function assertRetention({ keep, keepEvery }: Retention): void {
  assertPositiveIntegers({ keep, keepEvery });
  if (keep === undefined && keepEvery !== undefined) {
    throw new RestitchError("invalid", "keepEvery means nothing without keep, since no step is removed then");
  }
}

/** A step that cannot be removed does not hold up the others: it is kept, and its error is among `failures`. */
export async function removeOldSteps(
  run: RunFolder,
  options: RemovalOptions,
): Promise<PruneResult & { failures: RestitchError[] }> {
  const { reasons, sizes } = await planRemoval(run, options);
  const result = { removed: [] as RunStep[], kept: [] as ExplainedStep[], bytes: 0, failures: [] as RestitchError[] };
  for (const iteration of run.steps.keys()) {
    options.signal?.throwIfAborted();
    const step = folderOf(run, iteration);
    let reason = reasons.get(iteration);
    try {
      if (reason === undefined && !options.dryRun) await removeAtomically(step, INDEX_FILES, options.sync);
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      // Not found: another remover was first.
      if (error.code !== "not-found") {
        result.failures.push(error);
        reason = `it could not be removed: ${error.reason}`;
      }
    }
    if (reason !== undefined) result.kept.push({ iteration, path: step.path, reason });
    else {
      result.removed.push({ iteration, path: step.path });
      options.complete?.delete(iteration);
      result.bytes += sizes.get(iteration) ?? 0;
    }
  }
  return result;
}

interface Plan {
  /** Why each step stays. Any other goes. */
  readonly reasons: Map<Iteration, string>;
  readonly sizes: Map<Iteration, number>;
  /** The newest of the kept steps that are complete, if any step goes. */
  readonly newest?: number;
}

/** Reads a kept step in full only once it is clear that something would go. If it fails, an older one takes its place. */
async function planRemoval(run: RunFolder, options: RemovalOptions): Promise<Plan> {
  const verdicts = new Verdicts(run, options);
  let plan = await planWith(verdicts, run, options);
  for (let read = options.saved; options.check !== false && plan.newest !== undefined && plan.newest !== read; ) {
    read = plan.newest;
    await verdicts.faultOf(read, "all-data");
    // Also after a pass, since reading can take minutes, in which someone may have added a link or a file.
    plan = await planWith(verdicts, { ...run, listing: await run.place.list() }, options);
  }
  return plan;
}

async function planWith(verdicts: Verdicts, run: RunFolder, options: RemovalOptions): Promise<Plan> {
  const { keep, keepEvery, current = Number.POSITIVE_INFINITY } = options;
  const plan: Plan = { reasons: new Map(), sizes: new Map() };
  const { reasons, sizes } = plan;
  const complete: number[] = [];
  const due: number[] = [];
  for (const iteration of [...run.steps.keys()].reverse()) {
    if (iteration === "release") reasons.set(iteration, "it is the release");
    else if (current === "release" || iteration > current)
      reasons.set(iteration, "it is newer than the tracker's step");
    else if (complete.length < keep) {
      const fault = await verdicts.faultOf(iteration);
      if (!fault) complete.push(iteration);
      const reason = iteration === current ? "the tracker names it" : "it is among the newest complete steps";
      reasons.set(iteration, fault ? `it is recent, and does not count as complete: ${fault.message}` : reason);
    } else if (keepEvery !== undefined && iteration % keepEvery === 0) {
      reasons.set(iteration, `it is a multiple of ${keepEvery}`);
    } else due.push(iteration);
  }
  if (due.length === 0) return plan;

  const [newest] = complete;
  const filesOf = (iteration: number, files: Map<string, unknown>): StepFiles => ({
    names: [...files.keys()],
    content: () => verdicts.contentOf(iteration),
  });
  let kept: StepFiles | undefined;
  const whyStays = async (iteration: number): Promise<string | undefined> => {
    const step = folderOf(run, iteration);
    const reserved = await whyReserved(run, step, folderOf(run, newest));
    if (reserved) return reserved;
    const files = await filesUnder(step);
    kept ??= filesOf(newest, await filesUnder(folderOf(run, newest)));
    const foreign = await findForeignFile(filesOf(iteration, files), kept);
    if (foreign !== undefined) return `it holds ${JSON.stringify(foreign)}, which is no part of the checkpoint`;
    sizes.set(
      iteration,
      [...files.values()].reduce((sum, { size }) => sum + size, 0),
    );
    const fault = await verdicts.faultOf(iteration);
    if (!fault) return undefined;
    if (isNotUnderstood(fault)) return "its format is not recognised";
    const times = Array.from(files.values(), ({ modified = Number.POSITIVE_INFINITY }) => modified);
    const isQuiet = times.length > 0 && times.every((time) => time < Date.now() - QUIET_MS);
    return isQuiet ? undefined : "it is unfinished, and may still be being written";
  };
  for (const iteration of due) {
    const reason = await whyStays(iteration).catch((error) => {
      if (!(error instanceof RestitchError)) throw error;
      return `it could not be examined: ${error.reason}`;
    });
    // Another remover may have taken it meanwhile.
    if (reason && (await folderOf(run, iteration).stat())) reasons.set(iteration, reason);
  }

  const going = new Map(due.filter((it) => !reasons.has(it)).map((it) => [folderOf(run, it).name, it]));
  if (going.size === 0) return plan;
  const linked = await linkedSteps(run, new Set(going.keys()));
  for (const [name, link] of linked) reasons.set(going.get(name) as number, `${link} links to it`);
  return linked.size < going.size ? { ...plan, newest } : plan;
}
