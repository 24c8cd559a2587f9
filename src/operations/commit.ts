// Writes a plan to its destination: alone or as one of several ranks, afresh or from where a killed run stopped.
import { detectLauncher } from "../comm/launcher.ts";
import { mapConcurrently } from "../concurrency.ts";
import { type ExecuteOptions, execute } from "../engine/execute.ts";
import { fingerprint } from "../engine/fingerprint.ts";
import { type OutputFile, type Plan, planFiles } from "../engine/plan.ts";
import { Receipts } from "../engine/receipts.ts";
import { type Share, shareOf } from "../engine/shares.ts";
import { RestitchError } from "../errors.ts";
import type { Output } from "../formats/writer.ts";
import type { Report } from "../state/report.ts";
import type { Place } from "../storage/place.ts";
import type { StagedFiles } from "../storage/staging/files.ts";
import { clearLeftovers, hasOtherPlan, type OwnWork, Staging } from "../storage/staging/staging.ts";
import { assertWritable, canonical } from "./destination.ts";
import { downloadSources } from "./download.ts";

/** How an output is put in place. */
export interface CommitOptions {
  /** Plan and report, and write nothing. */
  dryRun?: boolean;
  /** Replace an existing destination, once the new one is whole. */
  overwrite?: boolean;
  /** Whether to wait until the output is on disk. The default is true. */
  sync?: boolean;
  /** Keep the files that a killed run of the same conversion finished; and keep this run's, should it fail. */
  resume?: boolean;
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

const OTHER_PLAN =
  "another run left work for this destination that cannot be used: its source's path or files, its options or its world size differ";

export function ranksOf({ distributed, worldSize }: CommitOptions): Ranks | undefined {
  if (!distributed) {
    if (worldSize !== undefined) throw new RestitchError("invalid", "--world-size goes with --distributed");
    return undefined;
  }
  const found = distributed === true ? detectLauncher(process.env, worldSize) : distributed;
  if (!found) {
    if (worldSize === 1) return undefined;
    const hint = "Start it with mpirun, srun or torchrun, or set RANK and WORLD_SIZE";
    throw new RestitchError("invalid", "--distributed found no launcher to say which rank this is", { hint });
  }
  const { rank, worldSize: size } = found;
  if (size === undefined)
    throw new RestitchError("invalid", "the launcher does not give the number of ranks", { hint: "Pass --world-size" });
  if (!(Number.isInteger(rank) && Number.isInteger(size) && rank >= 0 && rank < size)) {
    throw new RestitchError("invalid", `there is no rank ${rank} among ${size}`);
  }
  return { rank, worldSize: size };
}

/** Writes the whole output, or leaves the destination as it was. `sources` end with the checkpoint's own place. */
export async function commitPlan(
  destination: Place,
  output: Output,
  plan: Plan,
  sources: readonly Place[],
  options: CommitOptions &
    ExecuteOptions & { addition?: Addition; beforeWriting?: () => Promise<void>; report?: Report },
): Promise<Committed> {
  const { dryRun, sync = true, resume = false, addition } = options;
  const ranks = ranksOf(options);
  const real = await canonical(destination);
  const key = dryRun ? "" : fingerprint(plan) + (ranks ? `-of-${ranks.worldSize}` : "");
  const keepsWork = resume || ranks !== undefined;
  const target = output.kind === "run" ? real.child(output.step) : real;
  // Ranks that disagree would each succeed, and wait for the others for ever.
  if (keepsWork && !dryRun && (await hasOtherPlan(target, key))) options.report?.warn(OTHER_PLAN);
  const clear = async (keep: OwnWork["keep"]): Promise<boolean> => {
    const own = { key, keep, rank: ranks?.rank };
    const isDoneBeside = await clearLeftovers(real.parent, { targetName: real.name, own });
    return (await clearLeftovers(real, { own })) || isDoneBeside;
  };
  const isDone = !dryRun && (await clear(() => keepsWork));
  const share = ranks ? shareOf(plan, ranks.rank, ranks.worldSize) : { files: plan, alsoCheck: [] };
  if (isDone && ranks) return { resumedFiles: share.files.length, pendingRanks: [] };
  // What a run that was cut short put in place may not have been synced or checked, and is this one's to replace.
  const overwrite = isDone || options.overwrite === true;
  await assertWritable(destination, output, plan, sources, overwrite, await addition?.replaces()).catch(
    async (error) => {
      // A run that died while tidying up left a folder with none of its files, which no rerun would get to use.
      if (keepsWork && !dryRun) await clear((staged) => holdsAny(staged, plan));
      throw error;
    },
  );
  if (dryRun) return { resumedFiles: 0, pendingRanks: [] };
  await options.beforeWriting?.();

  const staging = await Staging.begin(target, {
    kind: output.kind === "run" ? "step" : output.kind,
    key,
    sync,
    resume,
    rank: ranks?.rank,
  });
  const receipts = new Receipts(staging, plan, (options.checkShare ?? 1) <= 1);
  try {
    const resumedFiles = await writeShare(staging, receipts, plan, share, ranks, options);
    const turn = ranks ? await signOff(staging, receipts, plan, share, ranks) : "commit";
    if (turn === "commit") {
      const added = addition ? await writeAddition(staging, addition, options.signal) : [];
      // Hours may have passed, in which someone else may have put something there.
      await assertWritable(destination, output, plan, sources, overwrite, await addition?.replaces());
      const tracker = output.kind === "run" ? output.tracker : undefined;
      await staging.commit([...added, ...plan], tracker, ranks && (() => receipts.clear()));
    } else await staging.leave();
    return { resumedFiles, pendingRanks: turn === "commit" ? [] : turn };
  } catch (error) {
    await (keepsWork ? staging.leave() : staging.discard());
    throw namingDestination(error, staging, destination.path + target.path.slice(real.path.length));
  }
}

async function holdsAny(staged: StagedFiles, plan: Plan): Promise<boolean> {
  return (await mapConcurrently(plan, ({ name }) => staged.sizeOf(name))).some((size) => size !== undefined);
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
    // Checks of values concern the whole checkpoint, and nothing is committed until rank 0 has passed them.
    probes: ranks && ranks.rank > 0 ? [] : options.probes,
    onFileDone: plan.length > 1 ? (file) => receipts.addFile(file) : undefined,
  });
  options.signal?.throwIfAborted();
  return files.length - unfinished.length;
}

async function writeAddition(staging: Staging, addition: Addition, signal?: AbortSignal): Promise<Plan> {
  const added = planFiles(await addition.files());
  await execute(added, (file) => staging.create(file), { signal });
  signal?.throwIfAborted();
  return added;
}

/** Records that this rank is done, and gives the ranks that are still to finish, unless it falls to this one to commit. */
async function signOff(
  staging: Staging,
  receipts: Receipts,
  plan: Plan,
  { files }: Share,
  { rank, worldSize }: Ranks,
): Promise<number[] | "commit"> {
  // A heartbeat after another rank has committed would bring the folder back.
  await staging.heartbeat.pause();
  await receipts.addRank(rank, files);
  const pending = await receipts.pendingRanks(worldSize);
  if (pending?.length !== 0 || !(await receipts.claimCommit(rank))) return pending ?? [];
  if ((await receipts.pendingRanks(worldSize))?.length !== 0) {
    // Another rank committed in between, and our claim made the folder again.
    await staging.folder.remove();
    return [];
  }
  if (await staging.firstMissing(plan)) {
    // Receipts have outlived their files, as after a crash in the tidying up of an earlier commit.
    const others = [...Array(worldSize).keys()].filter((other) => other !== rank);
    await receipts.recall(others);
    if (others.length > 0) return others;
  }
  await staging.heartbeat.start();
  return "commit";
}

/** The user never sees the hidden folder, so its name would only puzzle. */
function namingDestination(error: unknown, { folder }: Staging, shown: string): unknown {
  const content = `${folder.path}/new`;
  if (!(error instanceof RestitchError) || !error.file?.startsWith(content)) return error;
  const { code, reason, tensor, hint, cause } = error;
  return new RestitchError(code, reason, { file: shown + error.file.slice(content.length), tensor, hint, cause });
}
