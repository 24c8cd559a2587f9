import { faultOfStep } from "../checks/step-status.ts";
import { RestitchError } from "../errors.ts";
import { CHECKPOINT_FILES } from "../formats/registry.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { stepsOfRun, trackedStep } from "../formats/run-steps.ts";
import { isModelFile } from "../models/model-files.ts";
import { assertRetention, expiredSteps } from "../runs/retention.ts";
import { locate } from "../storage/locate.ts";
import type { Place } from "../storage/place.ts";
import { finishRemovals, isStagingName, removeAtomically } from "../storage/staging/staging.ts";
import type { FileInfo } from "../storage/storage.ts";
import { filesUnder } from "../storage/walk.ts";
import type { ExplainedStep, RunStep } from "./latest.ts";

/** Options of {@link prune}. */
export interface PruneOptions {
  /** Keep this many whole steps, counting back from the tracker's. */
  keep: number;
  /** Also keep each step whose iteration is a multiple of this. */
  keepEvery?: number;
  /** Say what would be removed, and remove nothing. */
  dryRun?: boolean;
  /** Stops before the next step is removed. */
  signal?: AbortSignal;
}

/** What {@link prune} did, or in a dry run would do. Both lists are oldest first. */
export interface PruneResult {
  /** The steps that are gone. */
  readonly removed: readonly RunStep[];
  /** The steps that stay, each with the reason. */
  readonly kept: readonly ExplainedStep[];
  /** The size of the removed steps together. */
  readonly bytes: number;
}

/** An unfinished step that changed more recently than this may still have a writer. */
const QUIET_MS = 3_600_000;

/** What verl and Megatron-Bridge add to a step. */
const TRAINER_FOLDERS = /^((actor|critic)\/)?(huggingface\/)?/;
const TRAINER_FILE = /^(data\.pt|fsdp_config\.json|lora_train_meta\.json|run_config\.yaml|train_state\.pt)$/;

type State = "whole" | "unfinished" | "unknown";

/**
 * Removes old steps of a run folder. It never removes the newest whole step, the tracker's or a later one, `release`,
 * a step that may be being written, or one that holds anything it does not recognise.
 *
 * @example
 * ```ts
 * await prune("runs/llama", { keep: 3, keepEvery: 1000 });
 * ```
 */
export async function prune(run: string, options: PruneOptions): Promise<PruneResult> {
  return prunePlace(await locate(run), options);
}

async function prunePlace(run: Place, { keep, keepEvery, dryRun, signal }: PruneOptions): Promise<PruneResult> {
  if (keep === undefined) throw new RestitchError("invalid", "keep must say how many steps stay");
  assertRetention({ keep, keepEvery });
  if (!dryRun) await finishRemovals(run);
  const steps = await stepsOfRun(run);
  const states = new Map<Iteration, State>();
  const stateOf = async (iteration: Iteration): Promise<State> => {
    const state =
      states.get(iteration) ?? (await examine(run.child(steps.get(iteration) as string), iteration, signal));
    states.set(iteration, state);
    return state;
  };
  const tracked = await trackedStep(run);
  const current = tracked ?? Number.POSITIVE_INFINITY;
  const isWhole = async (iteration: number): Promise<boolean> => (await stateOf(iteration)) === "whole";
  const expired = new Set<Iteration>(await expiredSteps(steps.keys(), current, { keep, keepEvery }, isWhole));
  const inUse = await stepsInUse(run);

  const whyCurrent = async (iteration: Iteration): Promise<string> => {
    if (iteration === tracked) return "the tracker names it";
    if (iteration === "release") return "it is the release";
    if (current === "release" || iteration > current) return "it is newer than the tracker's step";
    if (keepEvery !== undefined && iteration % keepEvery === 0) return `it is a multiple of ${keepEvery}`;
    return (await isWhole(iteration))
      ? "it is among the newest whole steps"
      : "it is recent, and not known to be whole";
  };
  const result = { removed: [] as RunStep[], kept: [] as ExplainedStep[], bytes: 0 };
  for (const [iteration, name] of steps) {
    signal?.throwIfAborted();
    const step = run.child(name);
    const files = expired.has(iteration) ? await filesUnder(step) : new Map<string, FileInfo>();
    const reason = expired.has(iteration)
      ? (inUse.get(name) ?? whyUnsafe(files, await stateOf(iteration)))
      : await whyCurrent(iteration);
    if (reason) {
      result.kept.push({ iteration, path: step.path, reason });
      continue;
    }
    for (const { size } of files.values()) result.bytes += size;
    if (!dryRun) await removeAtomically(step);
    result.removed.push({ iteration, path: step.path });
  }
  return result;
}

async function examine(step: Place, iteration: Iteration, signal: AbortSignal | undefined): Promise<State> {
  try {
    return (await faultOfStep(step, iteration, signal)) ? "unfinished" : "whole";
  } catch (error) {
    if (error instanceof RestitchError && error.code !== "io") return "unknown";
    throw error;
  }
}

/** Why each of the names that a link or a writer needs must stay. */
async function stepsInUse(run: Place): Promise<Map<string, string>> {
  const reasons = new Map<string, string>();
  const inside = (await run.storage.canonical(run.path)).replaceAll("\\", "/").replace(/\/?$/, "/");
  const names = [...(await run.list()).keys()];
  for (const name of names) {
    if (isStagingName(name)) {
      for (const step of names) if (name.startsWith(`.${step}.`)) reasons.set(step, "it is being written");
      continue;
    }
    const real = (await run.storage.canonical(run.child(name).path)).replaceAll("\\", "/");
    if (real === inside + name) continue;
    reasons.set(name, "it is a link");
    if (real.startsWith(inside)) reasons.set(real.slice(inside.length).split("/")[0], `${name} links to it`);
  }
  return reasons;
}

function isRecognised(file: string): boolean {
  const [name, ...deeper] = file.replace(TRAINER_FOLDERS, "").split("/");
  if (deeper.length > 0 && !file.endsWith(".pt")) return false;
  return isModelFile(name) || [TRAINER_FILE, ...CHECKPOINT_FILES].some((pattern) => pattern.test(name));
}

function whyUnsafe(files: ReadonlyMap<string, FileInfo>, state: State): string | undefined {
  const stranger = [...files.keys()].find((file) => !isRecognised(file));
  if (stranger !== undefined) return `it holds ${JSON.stringify(stranger)}, which is not recognised`;
  if (state === "whole") return undefined;
  if (state === "unknown") return "its format is not recognised";
  const times = Array.from(files.values(), ({ version }) => Number(version));
  const isQuiet = times.length > 0 && times.every((time) => time < Date.now() - QUIET_MS);
  return isQuiet ? undefined : "it is unfinished, and may still be being written";
}
