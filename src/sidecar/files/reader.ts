// The commands behind Python's `CheckpointReader`, which shows any checkpoint to `dcp.load` as one chunk per tensor.
import { refuseDamage } from "../../checks/judge.ts";
import { PyGlobal, reachableFrom } from "../../encodings/pickle/values.ts";
import type { Resources } from "../../engine/budget.ts";
import { examine } from "../../engine/execute.ts";
import { CheckLedger, JobChecks } from "../../engine/job-checks.ts";
import type { Slot } from "../../engine/plan.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { openContainers, unpacked } from "../../engine/unpack.ts";
import { isOneObject } from "../../formats/dcp/nesting.ts";
import { locateSource } from "../../formats/locate-source.ts";
import { openCheckpoint } from "../../runs/choose-step.ts";
import { assertChecksPass, checksOf } from "../../state/checks.ts";
import { assertDistinctNames, type Entry, isTensorEntry, stepName } from "../../state/entry.ts";
import { isWeight, parameterOf } from "../../state/roles.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { joinContainers } from "../../state/tree.ts";
import type { Box } from "../../tensor/box.ts";
import { slice } from "../../tensor/primitives.ts";
import type { StoredSource } from "../../tensor/source.ts";
import { Tensor, tensorOver } from "../../tensor/tensor.ts";
import { catalogOf, entered, type WantedKind } from "../../training/load/match.ts";
import type { LoadOptions } from "../../training/load/options.ts";
import { archived } from "../../training/load/sources.ts";
import { hasTransforms, transformed } from "../../training/load/transform.ts";
import type { Call } from "../call.ts";
import { fillWindow } from "./window.ts";

/** Options of `CheckpointReader`. */
export interface ReaderOptions
  extends Pick<LoadOptions, "iteration" | "names" | "config" | "rules" | "reverse" | "allow">,
    Resources {
  /** Whether only weights will be loaded, so that optimizer state need not follow a change of names. */
  weightsOnly?: boolean;
  /** Whether to check stored checksums. The default is true. */
  check?: boolean;
}

type Read = Box & { readonly name: string };

let snapshot: Snapshot;
let catalog: Map<string, Entry>;
let reading: ReadOptions;
/** The checks of stored ranges, which go on from one read to the next. */
let sharedChecks: CheckLedger | undefined;

export async function open({ path, options }: { path: string; options: ReaderOptions }, call: Call): Promise<object> {
  const { iteration, check = true, weightsOnly, memory, threads } = options;
  const source = await locateSource(path);
  const stored = await openCheckpoint(source, { iteration, check, weightsOnly });
  sharedChecks = check ? new CheckLedger() : undefined;
  reading = { origin: stored.origin, memory, threads, checkShare: check ? 0 : Number.POSITIVE_INFINITY };
  const wanted = weightsOnly ? stored.entries.filter(isWeight) : stored.entries;
  const found = check ? await refuseDamage(stored, wanted, source.storage, { ...reading, signal: call.signal }) : [];
  snapshot = hasTransforms(options) ? await transformed(stored, { ...options, finetune: weightsOnly }) : stored;

  const entries = joinContainers(snapshot.entries, snapshot.tree, isOneObject);
  assertDistinctNames(entries, stored.origin);
  catalog = await withOtherNames(entries);
  const paths = new Map(entries.map(({ name, path }) => [name, path]));
  const items = Array.from(catalog, ([name, { value }]) => ({
    name,
    // Only a name of the checkpoint's own has a path. torch makes every dict key a string.
    path: paths.get(name)?.map((step) => (typeof step === "number" ? step : stepName(step))),
    ...(value instanceof Tensor && { dtype: value.dtype, shape: value.shape }),
  }));
  return {
    path: stored.origin,
    iteration: stored.iteration,
    items,
    warnings: [...(snapshot.warnings ?? []), ...found],
  };
}

/** The entries under their own names, those that the `Checkpointer` knows, and those of a bare `model.state_dict()`. */
async function withOtherNames(entries: readonly Entry[]): Promise<Map<string, Entry>> {
  // Where a trainer kept float32 masters, they are the weights, and torch rounds them if the job's are narrower.
  const wanted = new Map<string, WantedKind>();
  for (const weight of entries.filter(isWeight).filter(isTensorEntry)) {
    const { dtype, shape } = weight.value;
    wanted.set(`model.${parameterOf(weight)}`, { dtype: snapshot.optimizer ? "float32" : dtype, shape });
  }
  const named = new Map(entries.map((entry) => [entry.name, entry]));
  const ofJob = await catalogOf(snapshot, entries.flatMap(entered), wanted);
  for (const [name, entry] of ofJob) named.set(name, entry);
  for (const [name, entry] of ofJob) {
    // In a flat checkpoint, a leading `model.` is part of the parameter's name.
    const isFlat = isWeight(entry) && name === parameterOf(entry);
    const bare = name.slice("model.".length);
    if (name.startsWith("model.") && !isFlat && !named.has(bare)) named.set(bare, entry);
  }
  return named;
}

function entryOf(name: string): Entry {
  const entry = catalog.get(name) as Entry;
  if (entry.damage) throw entry.damage;
  return entry;
}

function slotsOf(reads: readonly Read[]): Slot[] {
  return reads.map(({ name, ...box }) => ({ name, tensor: slice(entryOf(name).value as Tensor, box) }));
}

const rangeName = ({ bytes, position }: StoredSource): string => `${bytes.name} ${position}`;

/** Runs the checks that guard the reads. Gives each stored range with a checksum of which they take only a part. */
export async function partRanges(reads: Read[], { signal }: Call): Promise<[name: string, unread: number][]> {
  const entries = reads.map(({ name }) => entryOf(name));
  // An optimizer's step may come from a counter that lies elsewhere.
  const takesOptimizer = entries.some(({ role }) => role?.kind === "optimizer");
  const counters = takesOptimizer ? snapshot.entries.filter(({ role }) => role?.kind === "other") : [];
  await assertChecksPass(checksOf(snapshot.checks, [...entries, ...counters]), { ...reading, signal });
  const slots = sharedChecks ? slotsOf(reads) : [];
  await openContainers(slots.map(({ tensor }) => tensor));
  const unread = new Map<string, number>();
  for (const { name, tensor } of slots) {
    const checks = new JobChecks({ checkShare: 0 }).add([{ name, tensor: unpacked(tensor) }]);
    for (const { source, length, used } of new Set(checks)) {
      const rest = (unread.get(rangeName(source)) ?? length) - used;
      if (rest > 0) unread.set(rangeName(source), rest);
      else unread.delete(rangeName(source));
    }
  }
  return [...unread];
}

/** An object as `torch.save` bytes, with every class and function that unpickling them would look up. */
export async function object(name: string, { signal }: Call): Promise<object> {
  const entry = entryOf(name);
  await assertChecksPass(checksOf(snapshot.checks, [entry]), { ...reading, signal });
  const globals = [...reachableFrom(entry.value)].flatMap((it) => (it instanceof PyGlobal ? it.path : []));
  return { archive: await archived(entry.value), globals };
}

export function read({ window, reads }: { window: number; reads: Read[] }, { signal }: Call): Promise<void> {
  return fillWindow(window, slotsOf(reads), { ...reading, sharedChecks, signal });
}

/** Reads the rest of each range that was read in part, for its checksum, unless another rank does. */
export async function finish(leftToOthers: string[], { signal }: Call): Promise<void> {
  const others = new Set(leftToOthers);
  const alsoCheck = [...(sharedChecks?.open.values() ?? [])]
    .filter(({ complete, source }) => !complete && !others.has(rangeName(source)))
    .map(({ tensor: name, source }) => ({ name, tensor: tensorOver(source, [1]) }));
  await examine({ ...reading, sharedChecks, alsoCheck, signal });
}
