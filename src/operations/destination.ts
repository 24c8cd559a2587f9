// Decides whether a destination may be written.
import { bytesReadBy, type Plan } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import type { Listing } from "../formats/reader.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import type { Output } from "../formats/writer.ts";
import { option } from "../option-names.ts";
import { assertUnshared } from "../runs/in-use.ts";
import { assertUnprotected, contains, isMountPoint } from "../storage/access.ts";
import { underlying } from "../storage/overlay.ts";
import { Place } from "../storage/place.ts";
import { assertNotReadOnly } from "../storage/read-only.ts";
import { isStagingName } from "../storage/staging/files.ts";
import type { Tracker } from "../storage/staging/tracker.ts";
import { examineReplaced, notReplaced } from "./replaceable.ts";

/** The terms on which a destination is written. */
export interface Admission {
  /** Files of the old folder that the new one takes over. */
  readonly kept: readonly string[];
  /** For a run folder, unless its tracker must stay where it is. */
  readonly tracker?: Tracker;
  readonly warnings: readonly string[];
}

export async function canonical({ storage, path }: Place): Promise<Place> {
  return new Place(storage, await storage.canonical(path));
}

/** Whether a tracker's text names a later step than `other`. A release, which has no number, comes before all. */
export function isAhead(text: string, other: string): boolean {
  const [a, b] = [text, other].map((each) => Number(/\d+/.exec(each.replaceAll("_", ""))?.[0] ?? -1));
  return a > b;
}

/** Whether a file that the plan reads from `sources` really lies in `real`, as it can through a link. */
async function readsFrom(real: Place, plan: Plan, sources: readonly Place[]): Promise<boolean> {
  for (const path of new Set(bytesReadBy(plan).map(({ name }) => name))) {
    const file = new Place(real.storage, path);
    if (sources.some((source) => contains(source, file)) && contains(real, await canonical(file))) return true;
  }
  return false;
}

/** A folder that cannot be listed is no run. */
async function isStepOfRun({ parent, name }: Place): Promise<boolean> {
  const run = await readRunFolder(parent).catch(() => undefined);
  return [...(run?.steps.values() ?? [])].includes(name);
}

function isSource(reason: string, { path }: Place): RestitchError {
  return new RestitchError("invalid", `the destination ${reason}`, { file: path, hint: "Write somewhere else" });
}

/** Throws unless writing `destination` can lose nothing but the one checkpoint that `overwrite` gives up. */
export async function admit(
  destination: Place,
  output: Output,
  plan: Plan,
  sources: readonly Place[],
  overwrite: boolean,
  alsoReplaces: readonly string[] = [],
): Promise<Admission> {
  await assertNotReadOnly(destination);
  const file = destination.path;
  const [real, ...realSources] = await Promise.all([destination, ...sources.flatMap(underlying)].map(canonical));
  if (realSources.some((source) => contains(real, source)))
    throw isSource("is the source, or contains it", destination);
  const free: Admission = { kept: [], tracker: output.kind === "run" ? output.tracker : undefined, warnings: [] };
  const info = await destination.stat();
  if (!info) {
    // A link that leads nowhere counts as missing.
    assertUnprotected(destination);
    return free;
  }
  if ((info.kind === "file") !== (output.kind === "file")) {
    const reason = `it is a ${info.kind}, and this format is written as a ${info.kind === "file" ? "folder" : "file"}`;
    throw new RestitchError("exists", reason, { file });
  }
  const listing = new Map(info.kind === "folder" ? await destination.list() : []);
  for (const name of listing.keys()) if (isStagingName(name)) listing.delete(name);
  if (info.kind === "folder" && listing.size === 0) return free;
  if (!overwrite)
    throw new RestitchError("exists", "it already exists", { file, hint: `Pass ${option("overwrite")} to replace it` });

  const checkpoint = await Promise.all(underlying(sources[sources.length - 1]).map(canonical));
  const isPart =
    checkpoint.some((part) => contains(part, real)) && (output.kind === "file" || real.name === "extra_state");
  if (isPart || (await readsFrom(real, plan, sources.flatMap(underlying))))
    throw isSource("is a part of the source", destination);

  if (output.kind === "run" && !listing.has(output.tracker.name) && !listing.has(output.step)) {
    if ((await readRunFolder(destination, listing)).steps.size === 0)
      throw notReplaced(destination, [...listing.keys()][0]);
  }
  const replaced = output.kind === "run" ? destination.child(output.step) : destination;
  assertUnprotected(replaced);
  if (output.kind !== "folder" && isMountPoint(await canonical(replaced))) {
    const hint = "Mount the folder above it, or write somewhere else";
    throw new RestitchError("exists", "it is a mount point, so it cannot be replaced", { file: replaced.path, hint });
  }
  if (output.kind === "file") {
    await assertUnshared(real.parent, real.name);
    return free;
  }

  const { kept, losesTrainingState } = await examineReplaced(
    replaced,
    plan.map(({ name }) => name),
    alsoReplaces,
  );
  const isInSource = output.kind === "folder" && realSources.some((source) => contains(source, real));
  const isStep = output.kind === "folder" && (await isStepOfRun(real));
  if (losesTrainingState && (isStep || isInSource)) {
    const reason = "it holds a run's training state, and this output holds none to take its place";
    throw new RestitchError("exists", reason, { file, hint: "Write somewhere else, or remove the folder yourself" });
  }
  if (isStep && isInSource) throw isSource("is a step of the source's run", destination);
  await assertUnshared(output.kind === "run" ? replaced : real);
  const warnings = kept.map(
    (name) => `${name} was kept from the folder that was replaced, and may describe the old model`,
  );

  const stays = output.kind === "run" && (await whyTrackerStays(destination, listing, output));
  return stays ? { kept, warnings: [...warnings, stays] } : { ...free, kept, warnings };
}

/** A tracker never goes back to an earlier step. */
async function whyTrackerStays(
  run: Place,
  listing: Listing,
  { tracker: { name, text, second }, step, readSecondTracker }: Extract<Output, { kind: "run" }>,
): Promise<string | undefined> {
  const other = second && listing.has(second.name) ? second.name : undefined;
  const file = listing.has(name) ? name : other;
  if (!file) return undefined;
  const current =
    file === name ? (await run.child(file).readText()).trim() : await readSecondTracker?.(run.child(file));
  if (current === undefined || !isAhead(current, text)) return undefined;
  const remedy = other ? `write ${text} into ${name} and remove ${other}` : `write ${text} into it`;
  return `${file} stays at ${current}, so that the run goes on from there; ${remedy} to start from ${step}`;
}
