// What state each step of a run is in, and why.
import { isDamage } from "../checks/findings.ts";
import { type JudgeOptions, partsOfStep } from "../checks/judge.ts";
import { RestitchError } from "../errors.ts";
import { INDEX_FILES } from "../formats/registry.ts";
import type { Iteration } from "../formats/run-folder.ts";
import type { RunFolder } from "../formats/run-steps.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import type { FileInfo } from "../storage/storage.ts";
import { filesUnder } from "../storage/walk.ts";
import { folderOf, isNotUnderstood, judgeStepOf, type RunStep } from "./steps.ts";

export type StepFiles = ReadonlyMap<string, FileInfo>;

/** A step of a run, and its state. */
export interface StepState extends RunStep {
  /** An unfinished step is being saved, or its save was cut short. An unsupported one is in no format that can be read. */
  readonly state: "complete" | "unfinished" | "damaged" | "unsupported";
  /** Why it is not complete. */
  readonly reason?: string;
  /** The size of all its files together. */
  readonly bytes: number;
  /** When a file of it was last written, in ISO 8601. */
  readonly time?: string;
}

export interface Examination {
  readonly step: StepState;
  readonly snapshot?: Snapshot;
  readonly fault?: RestitchError;
}

/** How to open a checkpoint: a step is opened through its run, which may hold its config. */
export interface StepSource {
  readonly place: Place;
  readonly iteration?: Iteration;
}

/** Of a step with several models, the first: the actor. */
export async function sourceOfStep(run: RunFolder, iteration: Iteration): Promise<StepSource> {
  const step = folderOf(run, iteration);
  const [part] = await partsOfStep(step);
  return part === undefined ? { place: run.place, iteration } : { place: step.child(part) };
}

/** A tracker that is being rewritten, or is damaged, names no step. */
export async function trackedStep({ tracker }: RunFolder): Promise<Iteration | undefined> {
  return tracker?.read().catch(unlessDamage);
}

/** None, if the step is being removed. */
export async function filesOfStep(step: Place): Promise<StepFiles> {
  return (await filesUnder(step).catch(unlessDamage)) ?? new Map();
}

function unlessDamage(error: unknown): undefined {
  if (!isDamage(error)) throw error;
}

export function lastWritten(files: StepFiles): number {
  return [...files.values()].reduce((latest, { modified = 0 }) => Math.max(latest, modified), 0);
}

/** Whether the trainer has moved on from a step, by its tracker or else by a later step. */
export function isPast({ steps }: RunFolder, iteration: Iteration, tracked: Iteration | undefined): boolean {
  const order = (it: Iteration): number => (it === "release" ? -1 : it);
  if (tracked !== undefined) return order(iteration) <= order(tracked);
  return [...steps.keys()].at(-1) !== iteration;
}

export async function examineStep(
  run: RunFolder,
  iteration: Iteration,
  tracked: Iteration | undefined,
  options: JudgeOptions & { files?: StepFiles },
): Promise<Examination> {
  const folder = folderOf(run, iteration);
  const files = options.files ?? (await filesOfStep(folder));
  const modified = lastWritten(files);
  const facts = {
    iteration,
    path: folder.path,
    bytes: [...files.values()].reduce((sum, { size }) => sum + size, 0),
    time: modified > 0 ? new Date(modified).toISOString() : undefined,
  };
  const past = isPast(run, iteration, tracked);
  if (!past && files.has("training_args.bin") && !files.has("trainer_state.json")) {
    const fault = new RestitchError("damaged", "the Trainer has not saved its state yet", { file: folder.path });
    return { step: { ...facts, state: "unfinished", reason: fault.message }, fault };
  }
  const { snapshot, fault } = await judgeStepOf(run, iteration, options).catch((error) => {
    if (!isNotUnderstood(error) && !isDamage(error)) throw error;
    return { snapshot: undefined, fault: error };
  });
  if (!fault) return { step: { ...facts, state: "complete" }, snapshot };

  // A save writes its index last, so a fault in another file is damage once that is there.
  const faulty = fault.file?.slice(folder.path.length + 1) ?? "";
  const hasIndex = [...files.keys()].some((name) => name !== faulty && INDEX_FILES.includes(name.replace(/.*\//, "")));
  const isOver = iteration === tracked || (past ? hasIndex || files.has(faulty) : hasIndex && faulty !== "");
  const state = !isOver ? "unfinished" : isDamage(fault) ? "damaged" : "unsupported";
  return { step: { ...facts, state, reason: (fault as RestitchError).message }, fault };
}
