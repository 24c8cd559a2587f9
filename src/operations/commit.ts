// Writes a plan to its destination: alone or as one of several ranks, afresh or from where a killed run stopped.
import { detectLauncher } from "../comm/launcher.ts";
import { mapConcurrently } from "../concurrency.ts";
import { type ExecuteOptions, execute } from "../engine/execute.ts";
import { fingerprint } from "../engine/fingerprint.ts";
import { copiedFile, type OutputFile, type Plan, planFiles } from "../engine/plan.ts";
import { Receipts } from "../engine/receipts.ts";
import { type Share, shareOf } from "../engine/shares.ts";
import { RestitchError } from "../errors.ts";
import { INDEX_FILES } from "../formats/registry.ts";
import type { Output } from "../formats/writer.ts";
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import type { Place } from "../storage/place.ts";
import { Staging } from "../storage/staging/staging.ts";
import { UploadLost } from "../storage/storage.ts";
import { type Admission, admit, canonical } from "./destination.ts";
import { downloadSources } from "./download.ts";
import { EarlierWork } from "./earlier-work.ts";

/** How an output is put in place. */
export interface CommitOptions {
  /** Plan and report, and write nothing. */
  dryRun?: boolean;
  /** Replace an existing destination, once the new one is complete. */
  overwrite?: boolean;
  /** Whether to wait until the output is on disk. The default is true. */
  sync?: boolean;
  /** Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail. */
  resume?: boolean;
  /** With `resume` or `distributed`: discard the unfinished work of a different conversion to this destination. */
  restart?: boolean;
  /**
   * Write only this rank's share of the files. Every rank makes the same call, at any time, and the last to finish
   * commits. `true` takes the rank and the world size from the launcher.
   */
  distributed?: boolean | { rank: number; worldSize: number };
  /** The number of ranks, for a launcher that does not say. */
  worldSize?: number;
}

export interface Committed {
  /** How many files an earlier run had finished. */
  readonly resumedFiles: number;
  readonly pendingRanks: number[];
}

/** Files that are made only once the plan's are written, and that appear together with them. */
export interface Addition {
  files(): Promise<OutputFile[]>;
  /** The names that an earlier addition left at the destination, which may therefore be replaced. */
  replaces(): Promise<readonly string[]>;
}

interface Ranks {
  readonly rank: number;
  readonly worldSize: number;
}

export function ranksOf({ distributed, worldSize }: CommitOptions): Ranks | undefined {
  if (!distributed) {
    if (worldSize !== undefined)
      throw new RestitchError("invalid", `${option("worldSize")} goes with ${option("distributed")}`);
    return undefined;
  }
  const found = distributed === true ? detectLauncher(process.env, worldSize) : distributed;
  if (!found) {
    if (worldSize === 1) return undefined;
    const hint = "Start it with mpirun, srun or torchrun, or set RANK and WORLD_SIZE";
    throw new RestitchError("invalid", `${option("distributed")} found no launcher to say which rank this is`, {
      hint,
    });
  }
  const { rank, worldSize: size } = found;
  if (size === undefined)
    throw new RestitchError("invalid", "the launcher does not give the number of ranks", {
      hint: `Pass ${option("worldSize")}`,
    });
  if (!(Number.isInteger(rank) && Number.isInteger(size) && rank >= 0 && rank < size)) {
    throw new RestitchError("invalid", `there is no rank ${rank} among ${size}`);
  }
  return { rank, worldSize: size };
}

export interface CommitJob extends CommitOptions, ExecuteOptions {
  addition?: Addition;
  /** For long checks, which a destination that cannot be used should be spared. */
  beforeWriting?: () => Promise<void>;
  report?: Report;
}

/** Writes the complete output, or leaves the destination as it was. `sources` end with the checkpoint's own place. */
export async function commitPlan(...job: Parameters<typeof attemptCommit>): Promise<Committed> {
  return attemptCommit(...job).catch((error) => {
    // An object store drops an upload whose completion conflicts with another request. Only its own rank can resend it.
    if (error instanceof UploadLost && !job[4].distributed) return attemptCommit(...job);
    throw error;
  });
}

async function attemptCommit(
  destination: Place,
  output: Output,
  plan: Plan,
  sources: readonly Place[],
  options: CommitJob,
): Promise<Committed> {
  const { dryRun, sync = true, resume = false, restart, addition, signal } = options;
  const ranks = ranksOf(options);
  const real = await canonical(destination);
  const key = dryRun ? "" : fingerprint(plan) + (ranks ? `-of-${ranks.worldSize}` : "");
  const keepsWork = !dryRun && (resume || ranks !== undefined);
  const target = output.kind === "run" ? real.child(output.step) : real;
  const earlier = new EarlierWork(real, target, key, ranks?.rank);
  if (keepsWork) await earlier.takeOver(options);
  const isDone = !dryRun && (await earlier.recover());
  const share = ranks ? shareOf(plan, ranks.rank, ranks.worldSize) : { files: plan, alsoCheck: [] };
  if (isDone && ranks) return { resumedFiles: share.files.length, pendingRanks: [] };
  // What a run that was cut short put in place may not have been synced or checked, and is this one's to replace.
  const overwrite = isDone || options.overwrite === true;
  const examine = async (): Promise<Admission> => {
    const admission = await admit(destination, output, plan, sources, overwrite, await addition?.replaces());
    for (const warning of admission.warnings) options.report?.warn(warning);
    return admission;
  };
  await examine().catch(async (error) => {
    if (!dryRun) await earlier.clearSpent();
    throw error;
  });
  if (dryRun) return { resumedFiles: 0, pendingRanks: [] };
  if (keepsWork && !restart) await earlier.assertSamePlan();
  await options.beforeWriting?.();

  const kind = output.kind === "run" ? "step" : output.kind;
  const staging = await Staging.begin(target, { kind, key, sync, resume, restart, rank: ranks?.rank });
  const receipts = new Receipts(staging, plan, (options.checkShare ?? 1) <= 1);
  try {
    const resumedFiles = await writeShare(staging, receipts, plan, share, ranks, options);
    const turn = ranks ? await receipts.signOff(ranks.rank, ranks.worldSize, share.files) : "commit";
    if (turn !== "commit") {
      await staging.leave();
      // Ranks that disagree and began together would each succeed, and wait for the others for ever.
      if (turn.length > 0) await earlier.assertSamePlan();
      return { resumedFiles, pendingRanks: turn };
    }
    const added = await writeMore(staging, (await addition?.files()) ?? [], signal);
    await staging.takeTurn(signal);
    // Hours may have passed, in which someone else may have put something there.
    const { kept, tracker } = await examine();
    const copies = await mapConcurrently(
      kept.filter((name) => !added.some((file) => file.name === name)),
      async (name) => copiedFile(name, await target.child(name).openAsIs()),
    );
    const files = [...(await writeMore(staging, copies, signal)), ...added, ...plan];
    await staging.commit(files, tracker, { replace: overwrite, indexes: INDEX_FILES });
    return { resumedFiles, pendingRanks: [] };
  } catch (error) {
    await (keepsWork ? staging.leave() : staging.discard());
    throw namingDestination(error, staging, destination.path + target.path.slice(real.path.length));
  }
}

async function writeShare(
  staging: Staging,
  receipts: Receipts,
  plan: Plan,
  { files, alsoCheck }: Share,
  ranks: Ranks | undefined,
  options: CommitOptions & ExecuteOptions,
): Promise<number> {
  if (ranks) await receipts.removeRank(ranks.rank);
  const unfinished = await receipts.unfinished(files, options.resume === true || ranks !== undefined);
  await downloadSources(unfinished, options);
  await execute(unfinished, (file) => staging.create(file), {
    ...options,
    alsoCheck: [...alsoCheck, ...(options.alsoCheck ?? [])],
    onFileDone: plan.length > 1 || ranks ? (file) => receipts.addFile(file) : undefined,
  });
  options.signal?.throwIfAborted();
  return files.length - unfinished.length;
}

async function writeMore(staging: Staging, files: readonly OutputFile[], signal?: AbortSignal): Promise<Plan> {
  const plan = planFiles(files);
  if (plan.length > 0) await execute(plan, (file) => staging.create(file), { signal });
  signal?.throwIfAborted();
  return plan;
}

/** The user never sees the hidden folder, so its name would only puzzle. */
function namingDestination(error: unknown, { folder }: Staging, shown: string): unknown {
  const content = `${folder.path}/new`;
  if (!(error instanceof RestitchError) || !error.file?.startsWith(content)) return error;
  const { code, reason, tensor, hint, cause } = error;
  return new RestitchError(code, reason, { file: shown + error.file.slice(content.length), tensor, hint, cause });
}
