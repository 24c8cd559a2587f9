// The steps and the tracker of a run folder, under Megatron's names or DeepSpeed's.
import { RestitchError } from "../errors.ts";
import type { Place } from "../storage/place.ts";
import { LATEST, stepOfTag } from "./deepspeed/files.ts";
import type { Listing } from "./reader.ts";
import { type Iteration, iterationOf, readTracker, stepsIn, TRACKER_FILE } from "./run-folder.ts";

/** The folder name of each step, oldest first. */
export function namedSteps(listing: Listing): Map<Iteration, string> {
  const tags = [...listing].flatMap(([name, { kind }]) => {
    const iteration = stepOfTag(name);
    return kind === "folder" && name === `global_step${iteration}` ? [[iteration as number, name] as const] : [];
  });
  const steps = stepsIn(listing);
  return steps.size > 0 ? steps : new Map(tags.sort(([a], [b]) => a - b));
}

/** The same, for a folder that must have some. */
export async function stepsOfRun(run: Place): Promise<Map<Iteration, string>> {
  const info = await run.stat();
  if (!info) throw new RestitchError("not-found", "no such folder", { file: run.path });
  const steps = namedSteps(info.kind === "folder" ? await run.list() : new Map());
  if (steps.size > 0) return steps;
  throw new RestitchError("not-found", "it holds no steps of a run", {
    file: run.path,
    hint: "Give the folder that holds iter_0000100 or global_step100 and their like",
  });
}

/** A tracker that cannot be read is an error, and not the same as none. */
export async function trackedStep(run: Place): Promise<Iteration | undefined> {
  if (await run.child(TRACKER_FILE).stat()) return readTracker(run);
  const tracker = run.child(LATEST);
  if ((await tracker.stat())?.kind !== "file") return undefined;
  const tag = (await tracker.readText()).trim();
  const iteration = stepOfTag(tag) ?? iterationOf(tag);
  if (iteration !== undefined) return iteration;
  throw new RestitchError("unsupported", `it holds ${JSON.stringify(tag.slice(0, 40))}, which is no numbered step`, {
    file: tracker.path,
  });
}
