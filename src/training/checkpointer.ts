import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { singleRank } from "../comm/local.ts";
import { LockstepGroup } from "../comm/lockstep.ts";
import type { ProcessGroup } from "../comm/process-group.ts";
import { type Resources, threadCount } from "../engine/budget.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { type Iteration, iterationOf, stepFolderName } from "../formats/run-folder.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import { option } from "../option-names.ts";
import { hasSteps } from "../runs/find-step.ts";
import { assertUnshared } from "../runs/in-use.ts";
import { assertRetention, type Retention, removeOldSteps } from "../runs/retention.ts";
import { assertAllowKinds } from "../state/allow.ts";
import { Place } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import { findDisplacedStep } from "./load/interrupted.ts";
import type { LoadOptions, LoadResult } from "./load/options.ts";
import { megatronTorchFormat } from "./megatron/format.ts";
import type { Parallelism } from "./megatron/grid.ts";
import { onRoot } from "./root.ts";
import { BackgroundSave } from "./save/background.ts";
import { assertIteration } from "./save/capture.ts";
import { type StepFiles, StepWriter } from "./save/commit.ts";
import { Lineage } from "./save/lineage.ts";
import { awaitHandedOver, SaveByReceipts } from "./save/receipts.ts";
import type { State } from "./state/leaves.ts";
import { dcpFormat, type StepFormat } from "./step-format.ts";

/** Options of a {@link Checkpointer}. Every rank passes the same. */
export interface CheckpointerOptions extends Resources, Retention {
  /** The ranks of the job. By default, this one alone. */
  group?: ProcessGroup;
  /** Where the run folder is kept, if not in the file system. */
  storage?: Storage;
  /** Whether a step is made durable before the tracker names it. The default is true. */
  sync?: boolean;
  /** The default of each save's `overwrite`. */
  overwrite?: boolean;
  /** `dcp`, the default, or Megatron's folder for each model-parallel rank. */
  format?: "dcp" | "megatron-torch";
  /** For `megatron-torch`: how the ranks split the model. */
  parallelism?: Parallelism;
}

/** Options of a save. */
export interface SaveOptions {
  /** The number of steps done, or `release` to save `model` alone as weights to start from. */
  iteration: number | "release";
  /** Save even over the steps of a run that this job did not resume. */
  overwrite?: boolean;
}

/** A save that goes on in the background. */
export interface PendingSave {
  /** Settles once the tracker names the step. If nobody awaits it, the next call throws its failure instead. */
  readonly committed: Promise<void>;
}

/**
 * Saves and loads the sharded state of a running job, by default as PyTorch distributed checkpoints, in a run folder.
 * Every rank makes one, makes the same calls, and awaits each before the next. A call that fails, fails on all ranks.
 *
 * @example
 * ```ts
 * await using checkpointer = new Checkpointer("runs/demo", { group, keep: 3 });
 * if (await checkpointer.canResume()) await checkpointer.load(state);
 * await checkpointer.saveAsync(state, { iteration: 100 });
 * ```
 */
export class Checkpointer implements AsyncDisposable {
  readonly #path: string;
  readonly #options: CheckpointerOptions;
  readonly #format: StepFormat;
  /** Steps known to be complete, so that retention opens each at most once. */
  readonly #complete = new Map<Iteration, string>();
  readonly #lineage = new Lineage();
  /** A group of its own, so that the job's stays free during a background save. */
  #group: ProcessGroup | undefined;
  #pending: BackgroundSave | undefined;
  #current: Promise<unknown> | undefined;
  #closing: Promise<void> | undefined;

  /** `path` is the run folder. The first save makes it. */
  constructor(path: string, options: CheckpointerOptions = {}) {
    assertRetention(options);
    threadCount(options, 0);
    const { format = "dcp" } = options;
    if (!Object.hasOwn(STEP_FORMATS, format))
      throw new RestitchError("invalid", `format is "dcp" or "megatron-torch", not ${format}`);
    this.#format = STEP_FORMATS[format](options);
    this.#path = path;
    this.#options = { ...options };
  }

  /** Whether the run has a step to load. */
  canResume(): Promise<boolean> {
    return this.#call(async (group, run) => {
      await onRoot(group, "finding the checkpoint", () => awaitHandedOver(run));
      // Every rank looks, since rank 0's disk may not be the one that has the tracker.
      const own = await group.collectively("finding the checkpoint", () => hasSteps(run, this.#format.open));
      return (await group.allGather(own)).includes(true);
    });
  }

  /**
   * Fills `state` from a checkpoint with any sharding. Tensors are filled in place, and other values replaced. Names,
   * shapes, dtypes and coverage are checked on all ranks before anything changes.
   */
  load(state: State, options: LoadOptions = {}): Promise<LoadResult> {
    return this.#call(async (group, run) => {
      const { storage, memory, threads } = this.#options;
      const { place, moved } = await group.collectively("finding the checkpoint", async () => {
        if (options.iteration !== undefined) assertIteration(options.iteration);
        assertAllowKinds(options.allow ?? []);
        const place = options.from === undefined ? run : await locateSource(options.from, storage);
        if (group.rank === 0 && isPartOf(run, place)) await awaitHandedOver(run);
        return { place, moved: group.rank === 0 ? await findDisplacedStep(place, options.iteration) : undefined };
      });
      const displaced = await group.broadcast(moved);
      const source = displaced ? new Place(place.storage, place.path + displaced.below) : place;
      const result = await this.#format.load(group, source, state, {
        ...options,
        ...(displaced && { iteration: undefined, assumedIteration: displaced.iteration }),
        memory,
        threads,
      });
      if (!options.finetune && (await group.broadcast(isPartOf(run, place)))) {
        const iteration = result.release ? "release" : result.iteration;
        await onRoot(group, "listing the run", () => this.#lineage.resume(run, iteration));
      }
      return result;
    });
  }

  /** Saves `state` as a step, and moves the tracker to it. A job replaces only steps of its own run. */
  save(state: State, options: SaveOptions): Promise<void> {
    return this.#call(async (group, run) => {
      const declare = await this.#format.capture(group, state, options?.iteration, false);
      await this.#write(group, run, options, declare, false);
    });
  }

  /** Copies this rank's share of `state`, and saves it in the background. Once it returns, the state may change. */
  saveAsync(state: State, options: SaveOptions): Promise<PendingSave> {
    return this.#call(async (group, run) => {
      const declare = await this.#format.capture(group, state, options?.iteration, true);
      if (group instanceof LockstepGroup) return this.#handOver(group, run, options, declare);
      this.#pending = new BackgroundSave(this.#write(group, run, options, declare, true));
      return { committed: this.#pending.committed };
    });
  }

  /** Waits for a background save, and frees the copy's memory. The job's group stays open. */
  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  /** The same as `close`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #close(): Promise<void> {
    await this.#current?.catch(() => {});
    try {
      await this.#settle();
    } finally {
      await this.#format.close();
      await this.#group?.close();
    }
  }

  async #call<T>(action: (group: ProcessGroup, run: Place) => Promise<T>): Promise<T> {
    if (this.#closing || this.#current) {
      const reason = this.#closing ? "the checkpointer is closed" : "another call is running: await it first";
      throw new RestitchError("invalid", reason, { file: this.#path });
    }
    const call = async (): Promise<T> => {
      this.#group ??= this.#options.group ? await this.#options.group.duplicate() : singleRank();
      await this.#settle();
      return action(this.#group, await locateSource(this.#path, this.#options.storage));
    };
    const current = call();
    this.#current = current;
    try {
      return await current;
    } finally {
      this.#current = undefined;
    }
  }

  async #settle(): Promise<void> {
    const pending = this.#pending;
    this.#pending = undefined;
    await pending?.settle(this.#group as ProcessGroup);
  }

  #writer(run: Place, save: SaveOptions, declare: () => StepFiles<unknown>, background: boolean): StepWriter<unknown> {
    const { iteration, overwrite = this.#options.overwrite } = save;
    const { sync = true, memory, threads } = this.#options;
    const check = async (): Promise<void> => {
      if (!overwrite) await this.#lineage.assertFree(run, iteration, this.#format.open);
      await assertUnshared(run.child(stepFolderName(iteration)));
    };
    const onPublish = (): void => this.#lineage.add(iteration);
    return new StepWriter(run, iteration, declare, { sync, memory, threads, background, check, onPublish });
  }

  async #write(
    group: ProcessGroup,
    run: Place,
    options: SaveOptions,
    declare: () => StepFiles<unknown>,
    background: boolean,
  ): Promise<void> {
    const { iteration } = options;
    await this.#writer(run, options, declare, background).save(group);
    if (this.#options.keep === undefined) return;
    await onRoot(group, `removing old steps, after iteration ${iteration} was saved,`, () =>
      this.#retain(run, iteration),
    );
  }

  /** A background save with no group to use. The trainer that lent the group also tells its ranks of a failure. */
  async #handOver(
    group: ProcessGroup,
    run: Place,
    options: SaveOptions,
    declare: () => StepFiles<unknown>,
  ): Promise<PendingSave> {
    const writer = this.#writer(run, options, declare, false);
    await writer.begin(group);
    const save = new SaveByReceipts(group, writer);
    await save.handOver();
    // The trainer waits for this call's answer, which must not queue behind the planning of the files.
    const committed = sleep(1)
      .then(() => save.finish())
      .then(() => (group.rank === 0 ? this.#retain(run, options.iteration) : undefined));
    this.#pending = new BackgroundSave(committed.catch(() => {}));
    return { committed };
  }

  /** The step is saved, so trouble with older ones is only a warning. */
  async #retain(run: Place, saved: Iteration): Promise<void> {
    const { keep, keepEvery, sync } = this.#options;
    if (keep === undefined) return;
    const options = { keep, keepEvery, sync, current: saved, saved, complete: this.#complete, open: this.#format.open };
    const failures = await readRunFolder(run)
      .then(async (folder) => (await removeOldSteps(folder, options)).failures)
      .catch((error) => (error instanceof RestitchError ? [error] : Promise.reject(error)));
    for (const { message } of failures) process.emitWarning(`an old step could not be removed: ${message}`, "restitch");
  }
}

const STEP_FORMATS: Record<string, (options: CheckpointerOptions) => StepFormat> = {
  dcp({ parallelism }) {
    if (parallelism) throw new RestitchError("invalid", `parallelism goes with ${option("format", "megatron-torch")}`);
    return dcpFormat();
  },
  "megatron-torch": ({ parallelism = {}, group = { rank: 0, size: 1 } }) => megatronTorchFormat(parallelism, group),
};

/** Whether `place` is the run folder, or a step in it. */
function isPartOf(run: Place, place: Place): boolean {
  const folder = iterationOf(place.name) === undefined ? [place] : [place, place.parent];
  return folder.some(({ path }) => resolve(path) === resolve(run.path));
}
