// How ranks put one step into a run folder, whatever its format: complete and durable, or not at all.
import { randomBytes } from "node:crypto";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { type ExecuteOptions, execute } from "../../engine/execute.ts";
import { type OutputFile, planFiles } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { type Iteration, stepFolderName, TRACKER_FILE } from "../../formats/run-folder.ts";
import { readRunFolder } from "../../formats/run-steps.ts";
import type { Place } from "../../storage/place.ts";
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

export interface StepCommitOptions extends ExecuteOptions {
  readonly sync: boolean;
  /** Throws if the step may not be saved. Rank 0 asks before the files are written, and again before they appear. */
  check(): Promise<void>;
  /** Called on rank 0 once the step may appear, even if the save then fails. */
  onPublish(): void;
}

/** What a rank tells rank 0 once its files are written. */
export interface Written<Share> {
  readonly files: StagedFile[];
  readonly share: Share;
}

/** One rank's part in a step. Every rank writes into a hidden folder. Rank 0 then puts it in place, and moves the tracker. */
export class StepWriter<Share> {
  /** What errors call the work. */
  readonly saving: string;
  /** The hidden folder, once the step has begun. */
  folder!: Place;
  readonly #run: Place;
  readonly #target: Place;
  readonly #iteration: Iteration;
  readonly #declare: () => StepFiles<Share>;
  readonly #options: StepCommitOptions;
  #step: StepFiles<Share> | undefined;
  /** Rank 0 has it. */
  #staging: Staging | undefined;

  constructor(run: Place, iteration: Iteration, declare: () => StepFiles<Share>, options: StepCommitOptions) {
    [this.#run, this.#iteration, this.#declare, this.#options] = [run, iteration, declare, options];
    this.#target = run.child(stepFolderName(iteration));
    this.saving = `saving iteration ${iteration}`;
  }

  /** The whole save, for ranks that can talk until it ends. */
  async save(group: ProcessGroup): Promise<void> {
    await this.begin(group);
    await this.orDiscard(async () => {
      const all = await group.gather(await group.collectively(this.saving, () => this.writeOwn()));
      await onRoot(group, this.saving, () => this.commit(all as Written<Share>[]));
    });
  }

  begin(group: ProcessGroup): Promise<void> {
    return this.orDiscard(async () => {
      await onRoot(group, this.saving, async () => {
        await clearLeftovers(this.#run);
        await this.#options.check();
        // A key of its own, since ranks of a job whose rank 0 was killed may still be writing under the last one.
        const key = randomBytes(6).toString("hex");
        this.#staging = await Staging.begin(this.#target, { kind: "step", key, sync: this.#options.sync });
      });
      // Ranks may reach the run folder by different paths.
      this.folder = this.#run.child(await group.broadcast(this.#staging?.folder.name));
    });
  }

  async writeOwn(): Promise<Written<Share>> {
    const step = this.#declare();
    this.#step = step;
    const write = (): Promise<StagedFile[]> => this.#write(step.files);
    return { files: await (step.around?.(write) ?? write()), share: step.share };
  }

  /** For rank 0, once all ranks have written. */
  async commit(all: readonly Written<Share>[]): Promise<void> {
    const [staging, step] = [this.#staging as Staging, this.#step as StepFiles<Share>];
    const unseen = await staging.firstMissing(all.slice(1).flatMap(({ files }) => files.slice(0, 1)));
    if (unseen) throw this.#notShared(`it does not see ${unseen.name} as another rank wrote it`);
    const final = await this.#write(step.finalFiles(all.map(({ share }) => share)));
    // Of two jobs that save one step, the second finds the first's: here on a disk, and at the write in an object store.
    await staging.takeTurn();
    const replace = (await this.#target.stat()) !== undefined;
    const moves = await movesTracker(this.#run, this.#iteration);
    const tracker = moves ? { name: TRACKER_FILE, text: String(this.#iteration) } : undefined;
    await this.#options.check();
    this.#options.onPublish();
    await staging.commit([...all.flatMap(({ files }) => files), ...final], tracker, { replace });
  }

  async assertShared(): Promise<void> {
    if (!(await this.folder.stat())) throw this.#notShared("it does not see the folder that rank 0 made");
  }

  /** Whether the step in the run folder has a file such as this rank wrote. */
  async isPublished({ files: [first] }: Written<Share>): Promise<boolean> {
    return (await this.#target.child(first.name).stat())?.size === first.size;
  }

  /** Ends rank 0's heartbeat. */
  async leave(): Promise<void> {
    await this.#staging?.leave();
  }

  async orDiscard(work: () => Promise<void>): Promise<void> {
    try {
      await work();
    } catch (error) {
      await this.#staging?.discard();
      throw error;
    }
  }

  async #write(files: readonly OutputFile[]): Promise<StagedFile[]> {
    const staged = stagedFiles({ target: this.#target, folder: this.folder, kind: "folder", sync: this.#options.sync });
    const plan = planFiles(files);
    await execute(plan, (file) => staged.create(file), this.#options);
    return plan.map(({ name, size }) => ({ name, size }));
  }

  #notShared(reason: string): RestitchError {
    const hint = "All ranks must save to one folder, on storage that they share";
    return new RestitchError("io", reason, { file: this.#run.path, hint });
  }
}

/** A release beside numbered steps is an export. Were the tracker to name it, the next restart would begin at 0. */
async function movesTracker(run: Place, iteration: Iteration): Promise<boolean> {
  return iteration !== "release" || [...(await readRunFolder(run)).steps.keys()].every((step) => step === "release");
}
