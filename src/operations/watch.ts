import { setTimeout as sleep } from "node:timers/promises";
import { isDamage } from "../checks/findings.ts";
import { assertPositiveIntegers, RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { CHECKPOINT_FILES } from "../formats/registry.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { type RunFolder, readRunFolder } from "../formats/run-steps.ts";
import { option } from "../option-names.ts";
import { examineStep, filesOfStep, isPast, lastWritten, sourceOfStep, trackedStep } from "../runs/states.ts";
import { assertOneLayout, folderOf, openRun, type RunStep } from "../runs/steps.ts";
import { contains } from "../storage/access.ts";
import { locate } from "../storage/locate.ts";
import type { Place } from "../storage/place.ts";
import { isStagingName } from "../storage/staging/files.ts";
import { type ConvertOptions, type ConvertResult, chooseFormat, convertPlaces } from "./convert.ts";
import { canonical } from "./destination.ts";

/** Options of {@link watch}. With `overwrite`, a step that is newer than its export is converted again. */
export interface WatchOptions extends Omit<ConvertOptions, "iteration"> {
  /** Take only the steps whose iteration is a multiple of this. */
  every?: number;
  /** Convert the steps that are there, and return. */
  once?: boolean;
  /** The seconds between looks at the run. The default is 1. */
  interval?: number;
  /** Called, and awaited, once it is clear what becomes of a step. */
  onStep?: (step: WatchedStep) => unknown;
}

/** What became of a step. */
export interface WatchedStep extends RunStep {
  /** `skipped` was converted before. Only `once` reports `unfinished`. A `failed` step is sound, but was refused. */
  readonly status: "converted" | "skipped" | "unfinished" | "damaged" | "removed" | "failed";
  /** Its export, if there is one. */
  readonly destination?: string;
  /** Why it was not converted. */
  readonly reason?: string;
  /** What its conversion returned. */
  readonly result?: ConvertResult;
}

/** What {@link watch} did, with `once`. */
export interface WatchResult {
  /** In the order in which they were reported. */
  readonly steps: readonly WatchedStep[];
}

/** Where nothing marks the end of a save, the newest step must lie still for this many intervals. */
const QUIET_INTERVALS = 5;
/** How far the storage's clock may be behind ours. */
const CLOCK_SKEW_MS = 60_000;

/**
 * Converts each step of a run, as it becomes complete, to `destination/<its folder's name>`. It skips those that are
 * there already, and never changes the run. Without `once`, it runs until `signal` stops it.
 *
 * @example
 * ```ts
 * await watch("runs/llama", "out/steps", { to: "hf", once: true });
 * ```
 */
export async function watch(run: string, destination: string, options: WatchOptions = {}): Promise<WatchResult> {
  const { every, once, interval = 1, signal } = options;
  assertPositiveIntegers({ every });
  if (!(interval > 0)) throw new RestitchError("invalid", `${option("interval")} must be above 0, not ${interval}`);
  const [place, exports] = [await locateSource(run), await locate(destination)];
  chooseFormat(exports.child("step"), options);
  const watcher = new Watcher(exports, { ...options, interval });
  // A run that is only watched need not have begun.
  if (once) await openRun(place);
  while ((await watcher.look(await readRunFolder(place))) || !once) {
    await sleep(1000 * interval, undefined, { signal }).catch(() => signal?.throwIfAborted());
  }
  return { steps: watcher.steps };
}

type Outcome = Omit<WatchedStep, keyof RunStep>;

interface Seen extends RunStep {
  /** Its files when they were last listed, and since when they have been so. */
  stamp?: string;
  since: number;
  /** What was last reported of it, and the state of the run in which that was found. */
  status?: WatchedStep["status"];
  judged?: string;
}

const isExported = ({ status }: Seen): boolean => status === "converted" || status === "skipped";

class Watcher {
  /** With `once`, all that were reported. */
  readonly steps: WatchedStep[] = [];
  readonly #exports: Place;
  readonly #options: WatchOptions & { interval: number };
  readonly #seen = new Map<Iteration, Seen>();
  #hasExport = false;

  constructor(exports: Place, options: WatchOptions & { interval: number }) {
    [this.#exports, this.#options] = [exports, options];
  }

  /** Deals with each step that it can, and says whether any needs another look. */
  async look(run: RunFolder): Promise<boolean> {
    const { every, once, signal } = this.#options;
    assertOneLayout(run);
    for (const [iteration, seen] of this.#seen) {
      if (run.steps.has(iteration)) continue;
      this.#seen.delete(iteration);
      if (!isExported(seen)) await this.#tell(seen, { status: "removed", reason: "it was removed from the run" });
    }
    // Catching up with a trainer that is faster would never end.
    for (const iteration of once && this.#seen.size > 0 ? [] : run.steps.keys()) {
      if (this.#seen.has(iteration) || (every !== undefined && Number(iteration) % every !== 0)) continue;
      this.#seen.set(iteration, { iteration, path: folderOf(run, iteration).path, since: 0 });
    }
    const open = [...this.#seen.values()].filter((seen) => (once ? !seen.status : !isExported(seen)));
    if (open.length === 0) return false;
    await this.#assertApart(run);
    const [tracked, names] = [await trackedStep(run), await namesIn(this.#exports)];
    for (const seen of open) {
      signal?.throwIfAborted();
      const outcome = await this.#take(run, seen, tracked, names);
      if (outcome && outcome.status !== seen.status) await this.#tell(seen, outcome);
      this.#hasExport ||= isExported(seen);
    }
    return open.some(({ status }) => !status);
  }

  async #tell(seen: Seen, outcome: Outcome): Promise<void> {
    seen.status = outcome.status;
    const step = { iteration: seen.iteration, path: seen.path, ...outcome };
    if (this.#options.once) this.steps.push(step);
    await this.#options.onStep?.(step);
  }

  async #assertApart(run: RunFolder): Promise<void> {
    const [exports, root] = await Promise.all([this.#exports, run.place].map(canonical));
    const top = exports.path.slice(root.path.length + 1).split("/")[0];
    if (!contains(root, exports) || (top !== "" && ![...run.steps.values()].includes(top))) return;
    const details = { file: this.#exports.path, hint: "Write somewhere else" };
    throw new RestitchError("invalid", "the destination is the run, or lies in one of its steps", details);
  }

  /** No outcome means that it is too early to say. `names` are those in the destination. */
  async #take(
    run: RunFolder,
    seen: Seen,
    tracked: Iteration | undefined,
    names: string[],
  ): Promise<Outcome | undefined> {
    const { once, interval, overwrite, signal } = this.#options;
    const step = folderOf(run, seen.iteration);
    const target = this.#exports.child(step.name);
    const files = await filesOfStep(step);
    const exported = await exportTime(target, names);
    const isStale = exported !== undefined && exported < lastWritten(files);
    if (exported !== undefined && !(isStale && overwrite)) {
      const reason = `the step has changed since its export, which ${option("overwrite")} would replace`;
      return { status: "skipped", destination: target.path, reason: isStale ? reason : undefined };
    }

    const stamp = JSON.stringify([...files]);
    const hasChanged = stamp !== seen.stamp;
    if (hasChanged) seen.since = seen.stamp ? Date.now() : Math.min(Date.now(), lastWritten(files) + CLOCK_SKEW_MS);
    seen.stamp = stamp;
    const past = isPast(run, seen.iteration, tracked);
    const isQuiet = Date.now() - seen.since >= 1000 * interval * QUIET_INTERVALS;
    const state = JSON.stringify([stamp, past, isQuiet, seen.iteration === tracked]);
    if (state === seen.judged) return undefined;

    const examined = await examineStep(run, seen.iteration, tracked, { signal, files });
    let outcome: Outcome | undefined;
    if (examined.snapshot) {
      const hasEndMark = examined.snapshot.evidence?.index && examined.snapshot.origin === step.path;
      const isOver = past || isQuiet || hasEndMark || files.has("trainer_state.json");
      outcome = isOver ? await this.#convert(run, seen, target) : undefined;
    } else if (examined.step.state !== "unfinished") {
      outcome = { status: examined.step.state === "damaged" ? "damaged" : "failed", reason: examined.step.reason };
    } else if (once && (await step.stat())) outcome = { status: "unfinished", reason: examined.step.reason };
    // A step that is being written or removed looks damaged for a moment.
    if (outcome?.status === "damaged" && (hasChanged || JSON.stringify([...(await filesOfStep(step))]) !== stamp))
      return undefined;
    seen.judged = state;
    return outcome;
  }

  async #convert(run: RunFolder, { iteration, path }: Seen, target: Place): Promise<Outcome> {
    try {
      const source = await sourceOfStep(run, iteration);
      const result = await convertPlaces(source.place, target, { ...this.#options, iteration: source.iteration });
      return { status: "converted", destination: target.path, result };
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      const { code, file = path, message: reason } = error;
      const isOfStep = file === run.place.path || `${file}/`.startsWith(`${path}/`);
      if (isOfStep && (isDamage(error) || !(await folderOf(run, iteration).stat())))
        return { status: "damaged", reason };
      if (code === "exists") {
        const isDone = (await exportTime(target, await namesIn(this.#exports))) !== undefined;
        return isDone ? { status: "skipped", destination: target.path } : { status: "failed", reason };
      }
      // Until one step has been exported, a refusal is taken to be about the options.
      if (this.#hasExport && (code === "invalid" || code === "unsupported")) return { status: "failed", reason };
      throw error;
    }
  }
}

async function namesIn(folder: Place): Promise<string[]> {
  return [...(await folder.listIfFolder()).keys()];
}

/** When a step was exported. Not if a commit may have been cut short: converting again settles that. */
async function exportTime(target: Place, beside: readonly string[]): Promise<number | undefined> {
  const isStaged = (name: string): boolean => isStagingName(name) && name.startsWith(`.${target.name}.`);
  const info = beside.includes(target.name) && !beside.some(isStaged) ? await target.stat() : undefined;
  if (info?.kind !== "folder") return info && (info.modified ?? Number.POSITIVE_INFINITY);
  const files = await filesOfStep(target);
  // A folder that someone made for a step's logs is no export.
  const parts = [...files.keys()].flatMap((name) => name.split("/"));
  const hasData = parts.some((part) => CHECKPOINT_FILES.some((pattern) => pattern.test(part)));
  const isWhole = hasData && !(await namesIn(target)).some(isStagingName);
  return isWhole ? lastWritten(files) || Number.POSITIVE_INFINITY : undefined;
}
