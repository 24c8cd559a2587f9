// How ranks put one step into a run folder, whatever its format: complete and durable, or not at all.
import { randomBytes } from "node:crypto";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { type ExecuteOptions, execute } from "../../engine/execute.ts";
import { type OutputFile, planFiles } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { type Iteration, stepFolderName, TRACKER_FILE } from "../../formats/run-folder.ts";
import { readRunFolder } from "../../formats/run-steps.ts";
import type { Place } from "../../storage/place.ts";
import type { StagedFiles } from "../../storage/staging/files.ts";
import { clearLeftovers, type StagedFile, Staging, stagedFiles } from "../../storage/staging/staging.ts";
import { onRoot } from "../root.ts";

/** What one rank adds to a step. */
export interface StepFiles<Share> {
  readonly files: readonly OutputFile[];
  /** Plain data about them, for rank 0. */
  readonly share: Share;
  /** Called on rank 0 once all ranks have written. The last file is the one that makes the step look complete. */
  finalFiles(shares: Share[]): OutputFile[];
  /** Wraps the writing of `files`, where other ranks have a part in it. */
  around?<T>(write: () => Promise<T>): Promise<T>;
}

export interface CommitOptions extends ExecuteOptions {
  readonly sync: boolean;
  /** Throws if the step may not be saved. Rank 0 asks before the files are written, and again before they appear. */
  check(): Promise<void>;
  /** Called on rank 0 once the step may appear, even if the save then fails. */
  onPublish(): void;
}

/** Every rank writes into a hidden folder. Rank 0 then puts it in place, and moves the tracker. */
export async function commitStep<Share>(
  group: ProcessGroup,
  run: Place,
  iteration: Iteration,
  declare: () => StepFiles<Share>,
  options: CommitOptions,
): Promise<void> {
  const { sync } = options;
  const saving = `saving iteration ${iteration}`;
  const target = run.child(stepFolderName(iteration));
  let staging: Staging | undefined;
  try {
    await onRoot(group, saving, async () => {
      await clearLeftovers(run);
      await options.check();
      // A key of its own, since ranks of a job whose rank 0 was killed may still be writing under the last one.
      const key = randomBytes(6).toString("hex");
      staging = await Staging.begin(target, { kind: "step", key, sync });
    });
    // Ranks may reach the run folder by different paths.
    const folder = run.child(await group.broadcast(staging?.folder.name));
    const staged = stagedFiles({ target, folder, kind: "folder", sync });
    const { step, written } = await group.collectively(saving, async () => {
      const step = declare();
      const writeOwn = (): Promise<StagedFile[]> => write(staged, step.files, options);
      return { step, written: await (step.around?.(writeOwn) ?? writeOwn()) };
    });
    const all = (await group.gather({ written, share: step.share })) ?? [];
    await onRoot(group, saving, async () => {
      const unseen = await staging?.firstMissing(all.slice(1).flatMap(({ written }) => written.slice(0, 1)));
      if (unseen) {
        const hint = "All ranks must save to one folder, on storage that they share";
        throw new RestitchError("io", `it does not see ${unseen.name} as another rank wrote it`, {
          file: run.path,
          hint,
        });
      }
      const final = await write(staged, step.finalFiles(all.map(({ share }) => share)), options);
      await staging?.takeTurn();
      // Of two jobs that save one step, the second finds the first's: here on a disk, and at the write in an object store.
      await staging?.takeTurn();
      const replace = (await target.stat()) !== undefined;
      const tracker = (await movesTracker(run, iteration))
        ? { name: TRACKER_FILE, text: String(iteration) }
        : undefined;
      await options.check();
      options.onPublish();
      await staging?.commit([...all.flatMap((rank) => rank.written), ...final], tracker, { replace });
    });
  } catch (error) {
    await staging?.discard();
    throw error;
  }
}

/** A release beside numbered steps is an export. Were the tracker to name it, the next restart would begin at 0. */
async function movesTracker(run: Place, iteration: Iteration): Promise<boolean> {
  return iteration !== "release" || [...(await readRunFolder(run)).steps.keys()].every((step) => step === "release");
}

async function write(staged: StagedFiles, files: readonly OutputFile[], options: CommitOptions): Promise<StagedFile[]> {
  const plan = planFiles(files);
  await execute(plan, (file) => staged.create(file), options);
  return plan.map(({ name, size }) => ({ name, size }));
}
