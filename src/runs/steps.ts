// The steps of a run, and whether each is complete.
import { type Judgement, type JudgeOptions, judgeStep } from "../checks/judge.ts";
import { RestitchError } from "../errors.ts";
import type { Iteration } from "../formats/run-folder.ts";
import { type RunFolder, readRunFolder } from "../formats/run-steps.ts";
import type { Place } from "../storage/place.ts";

/** A step of a run folder. */
export interface RunStep {
  /** Its number, or `release`. */
  readonly iteration: number | "release";
  /** Its folder. */
  readonly path: string;
}

/** A step, and why a job treated it as it did. */
export interface ExplainedStep extends RunStep {
  /** Why it was passed over, or kept. */
  readonly reason: string;
}

/** What `latest` found. `iteration` and `path` are missing if no step is complete. */
export interface LatestResult extends Partial<RunStep> {
  /** The newer steps that are not complete, newest first. */
  readonly skipped: readonly ExplainedStep[];
}

/** What verl and transformers' Trainer write one after another, with no index. The first name marks such a step. */
const UNLISTED_PARTS = [
  ["actor", "critic", "data.pt"],
  ["trainer_state.json", "optimizer.pt", "scheduler.pt"],
];

const FOLDER = { kind: "folder", size: 0 } as const;

/** The run folder at `place`, which must have steps. */
export async function openRun(place: Place): Promise<RunFolder> {
  if (!(await place.stat())) throw new RestitchError("not-found", "no such folder", { file: place.path });
  const run = await readRunFolder(place);
  assertOneLayout(run);
  if (run.steps.size > 0) return run;
  throw new RestitchError("not-found", "it holds no steps of a run", {
    file: place.path,
    hint: "Give the folder that holds steps such as iter_0000100, global_step100, checkpoint-100 or step-100",
  });
}

export function assertOneLayout({ place, steps, otherStep }: RunFolder): void {
  if (otherStep === undefined) return;
  const reason = `it has no tracker, and steps named in two ways: ${[...steps.values()].at(-1)} and ${otherStep}`;
  throw new RestitchError("invalid", reason, { file: place.path, hint: "Give one step, or move one kind elsewhere" });
}

export function folderOf({ place, steps }: RunFolder, iteration: Iteration): Place {
  return place.child(steps.get(iteration) as string);
}

/** Judges a step by its own files, and by what the run's other steps show that it should hold. */
export async function judgeStepOf(run: RunFolder, iteration: Iteration, options: JudgeOptions): Promise<Judgement> {
  const fault = await findMissingPart(run, iteration);
  return fault ? { fault } : judgeStep(folderOf(run, iteration), options);
}

/** The same comparison where `given` led to a checkpoint at `origin`, which is a step or lies directly in one. */
export async function findMissingPartAround(given: Place, origin: Place): Promise<RestitchError | undefined> {
  for (const step of [origin, origin.parent].filter(({ path }) => path.length >= given.path.length)) {
    const [iteration] = (await readRunFolder(step.parent, new Map([[step.name, FOLDER]]))).steps.keys();
    if (iteration === undefined) continue;
    const run = await readRunFolder(step.parent, await step.parent.list().catch(() => new Map()));
    const fault = run.steps.get(iteration) === step.name && (await findMissingPart(run, iteration));
    if (fault) return fault;
  }
  return undefined;
}

/** It is compared with the step before it and with the tracker's, since the one before may be unfinished too. */
async function findMissingPart(run: RunFolder, iteration: Iteration): Promise<RestitchError | undefined> {
  if (iteration === "release") return undefined;
  const step = folderOf(run, iteration);
  const earlier = [...run.steps.keys()].filter((other) => other !== "release" && other < iteration);
  const tracked = await run.tracker?.read().catch(() => undefined);
  const prefixOf = ({ name }: Place): string => name.replace(/\d+$/, "");
  for (const other of earlier.filter((each) => each === tracked || each === earlier.at(-1))) {
    const sibling = folderOf(run, other);
    if (prefixOf(sibling) !== prefixOf(step)) continue;
    const listing = await sibling.list().catch(() => new Map());
    const parts = UNLISTED_PARTS.find(([mark]) => listing.has(mark)) ?? [];
    for (const part of parts.filter((name) => listing.has(name))) {
      const info = await step.child(part).stat();
      if (info && (info.kind === "folder" || info.size > 0)) continue;
      return new RestitchError("damaged", `it lacks ${part}, which ${sibling.name} has`, { file: step.path });
    }
  }
  return undefined;
}

/** The newest complete step, whatever the tracker says. With `orUnknown`, one that cannot be judged is taken too. */
export async function newestCompleteStep(
  run: RunFolder,
  options: JudgeOptions & { orUnknown?: boolean },
): Promise<LatestResult> {
  const skipped: ExplainedStep[] = [];
  for (const iteration of [...run.steps.keys()].reverse()) {
    const { path } = folderOf(run, iteration);
    const judgement = await judgeStepOf(run, iteration, options).catch((error) => {
      if (!options.orUnknown || !isNotUnderstood(error)) throw error;
    });
    if (!judgement?.fault) return { iteration, path, skipped };
    skipped.push({ iteration, path, reason: judgement.fault.message });
  }
  return { skipped };
}

/** Such a failure says nothing about whether a step is complete. */
export function isNotUnderstood(error: unknown): error is RestitchError {
  return error instanceof RestitchError && ["unsupported", "invalid"].includes(error.code);
}
