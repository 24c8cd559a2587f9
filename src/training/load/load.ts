// A load, from finding the step to changing the state. Whatever can be checked is checked before anything changes.
import { isDeepStrictEqual } from "node:util";
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { examine } from "../../engine/execute.ts";
import { RestitchError } from "../../errors.ts";
import { openSnapshot } from "../../formats/open.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { option } from "../../option-names.ts";
import { findStep } from "../../runs/find-step.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import type { Place } from "../../storage/place.ts";
import { Problems } from "../holdings.ts";
import { Restorer } from "../state/from-python.ts";
import {
  type Cell,
  EXTRA_STATE,
  isEmptyContainer,
  type Leaves,
  RemoteState,
  readerOf,
  type State,
} from "../state/leaves.ts";
import type { StoredEntry } from "../state/remote.ts";
import { withChecksums } from "./checksums.ts";
import { assertNothingDropped } from "./dropped.ts";
import { storedOptimizers } from "./match.ts";
import { type ExtraStateReport, isModelOnly, type LoadOptions, type LoadResult, type LoadSettings } from "./options.ts";
import {
  assertReadable,
  type Delivery,
  planFromFiles,
  readOwn,
  relayExtraState,
  relayValues,
  type View,
} from "./sources.ts";
import { hasTransforms, transformed } from "./transform.ts";
import { openVisible } from "./visible.ts";
import { type Agreement, matchAll, type Outline, outlineOf } from "./wanted.ts";

export interface Loaded {
  readonly result: LoadResult;
  /** The Python values that it found, by name. */
  readonly loaded: Map<string, PyValue>;
}

export async function load(group: ProcessGroup, place: Place, state: State, options: LoadSettings): Promise<Loaded> {
  const stored = await openOnReaders(group, place, options);
  const snapshot = hasTransforms(options)
    ? await group.collectively("renaming the checkpoint", () => stored && transformed(stored, options))
    : stored;
  const { rank: reporter, ...outline } = await outlineOf(group, snapshot);
  outline.iteration ??= options.assumedIteration;
  const modelOnly = isModelOnly(outline.iteration, options);
  const optimizers = state instanceof RemoteState && !modelOnly ? await listOptimizers(group, snapshot, reporter) : [];
  const leaves = await group.collectively("reading the state", () =>
    readerOf(state)(modelOnly ? "model" : undefined, optimizers),
  );
  const agreement = await matchAll(group, snapshot, reporter, leaves, options);
  if (modelOnly && agreement.wanted.size === 0) {
    const why = options.finetune ? "finetune loads only a model" : "a release holds only a model";
    throw new RestitchError("invalid", `${why}, and the state has no \`model\``, { file: outline.origin });
  }
  if (options.strict ?? true) {
    const all = await group.gather(leaves.collections, reporter);
    await group.collectively("matching the state", () => {
      if (all && agreement.view) return assertNothingDropped(agreement.view, all.flat(), options);
    });
  }
  const delivery =
    (options.readers ?? "all") === "all"
      ? await group.collectively("planning a load", () => readOwn(group, agreement.view as View, leaves, options))
      : await relay(group, agreement, leaves, { ...options, reporter: group.rank === reporter });
  const warnings = [...outline.warnings, ...agreement.warnings];
  return finishLoad(group, leaves, delivery, { ...outline, ...agreement, warnings }, options);
}

async function listOptimizers(
  group: ProcessGroup,
  snapshot: Snapshot | undefined,
  reporter: number,
): Promise<StoredEntry[]> {
  const own = await group.collectively("opening the checkpoint", () => snapshot && storedOptimizers(snapshot));
  // Where every rank has a view, there is no need to send what may be a long list.
  const isKnown = (await group.allGather(own !== undefined)).every(Boolean);
  return isKnown ? (own as StoredEntry[]) : group.broadcast(own, reporter);
}

/** The last checks, and then the change of the state. */
export async function finishLoad(
  group: ProcessGroup,
  leaves: Leaves,
  delivery: Delivery,
  { iteration, origin, warnings, missing, unused }: Omit<Outline, "rank"> & Pick<Agreement, "missing" | "unused">,
  options: LoadSettings,
): Promise<Loaded> {
  const restorer = new Restorer();
  const loaded = new Map(delivery.values);
  await group.collectively("checking the checkpoint", async () => {
    if (leaves.extraState && delivery.extraStateRanks.length === 0) assertOptional(leaves.extraState, origin, options);
    await assertReadable(delivery.reads);
    if (options.verify) await examine({ ...options, alsoCheck: delivery.reads, checkShare: 0 });
    if (leaves.extraState && delivery.extraState) loaded.set(EXTRA_STATE, await readTorchFile(delivery.extraState));
    const problems = new Problems();
    if (leaves.remote) restorer.missing.push(...(await leaves.remote.prepare(loaded, missing)));
    else await prepareValues(restorer, leaves, loaded, problems);
    for (const name of (options.strict ?? true) ? restorer.missing : []) problems.addMissing(name);
    problems.throwIfAny(origin);
  });
  if (options.verify === undefined) await withChecksums(group, options, delivery.fill);
  else await delivery.fill({ checkShare: Number.POSITIVE_INFINITY });
  await group.collectively("handing over the state", async () => {
    await restorer.apply();
    for (const finish of leaves.finishers) await finish();
  });

  const extraState = leaves.extraState && reportExtraState(group, delivery.extraStateRanks);
  const result = {
    iteration: typeof iteration === "number" && !options.finetune ? iteration : 0,
    release: iteration === "release",
    missing: [...missing, ...restorer.missing],
    unused,
    extraState,
    warnings: [...warnings, ...(extraState ? extraStateWarnings(group, delivery.extraStateRanks, extraState) : [])],
  };
  return { result, loaded };
}

/**
 * Rank 0 alone chooses the step, so that a tracker that moves meanwhile cannot split the ranks. The others open the
 * likely one while they wait.
 */
async function openOnReaders(group: ProcessGroup, place: Place, options: LoadOptions): Promise<Snapshot | undefined> {
  const { readers = "all", iteration, fallback } = options;
  if (!["all", "first", "any"].includes(readers)) {
    throw new RestitchError("invalid", `readers is "all", "first" or "any", not ${readers}`);
  }
  if (readers === "any") {
    if (!fallback) return openVisible(group, place, { iteration, judge: true });
    throw new RestitchError("invalid", 'fallback needs a rank that sees every file, so not readers: "any"');
  }
  const snapshot = await group.collectively("finding the checkpoint", () => {
    if (group.rank === 0) return findStep(place, { ...options, mayLeaveOptimizer: true });
    return readers === "all" ? openSnapshot(place, { iteration }).catch(() => undefined) : undefined;
  });
  if (readers === "first") return snapshot;
  const chosen = { iteration: await group.broadcast(snapshot?.iteration) };
  return group.collectively("opening the checkpoint", () =>
    snapshot && snapshot.iteration === chosen.iteration ? snapshot : openSnapshot(place, chosen),
  );
}

async function relay(
  group: ProcessGroup,
  { view, wanted, missing }: Agreement,
  leaves: Leaves,
  options: LoadOptions & { reporter: boolean },
): Promise<Delivery> {
  const absent = new Set(missing);
  const targets = leaves.tensors.filter(({ name }) => !absent.has(name));
  const move = await planFromFiles(group, view, wanted, targets, { ...options, fill: leaves.remote?.fill });
  const values = await relayValues(group, view, wanted);
  await group.collectively("reading plain values", () => {
    for (const [name, { damage }] of options.reporter ? (view?.found ?? []) : []) {
      if (typeof wanted.get(name) !== "string" || values.has(name)) continue;
      throw (
        damage ?? new RestitchError("damaged", "no rank can read it", { file: view?.snapshot.origin, tensor: name })
      );
    }
  });
  const extra = await relayExtraState(group, view?.snapshot, leaves.extraState !== undefined);
  return { ...extra, values, reads: move.reads(), fill: (reading) => move.run(reading) };
}

async function prepareValues(
  restorer: Restorer,
  { values, extraState }: Leaves,
  loaded: ReadonlyMap<string, PyValue>,
  problems: Problems,
): Promise<void> {
  // With several optimizers, one option of a group is stored once for each of its parameters.
  const byCell = new Map<unknown, { name: string; value: unknown }>();
  for (const leaf of extraState ? [...values, { ...extraState, name: EXTRA_STATE }] : values) {
    const { name, assign } = leaf;
    if (!loaded.has(name)) continue;
    const value = await restorer.prepare(name, loaded.get(name) as PyValue, leaf);
    const other = byCell.get(assign) ?? { name, value };
    byCell.set(assign, other);
    if (!isDeepStrictEqual(other.value, value)) problems.add(name, `it differs from ${other.name}, now in its group`);
  }
}

/** With no rank's extra state, a job would resume at its first sample. An empty object asks only for what there is. */
function assertOptional({ value }: Cell, file: string, { strict = true }: LoadOptions): void {
  if (!strict || isEmptyContainer(value)) return;
  const hint = `Pass ${option("finetune", true)} to load the model alone, or ${option("strict", false)} to load what there is`;
  throw new RestitchError("not-found", "the checkpoint has it for no rank", { file, tensor: EXTRA_STATE, hint });
}

function reportExtraState({ rank, size }: ProcessGroup, saved: readonly number[]): ExtraStateReport {
  const has = new Set(saved);
  return {
    loaded: has.has(rank),
    missingRanks: Array.from({ length: size }, (_, each) => each).filter((each) => !has.has(each)),
    unusedRanks: saved.filter((each) => each >= size),
  };
}

function extraStateWarnings({ size }: ProcessGroup, saved: readonly number[], report: ExtraStateReport): string[] {
  const [missing, unused] = [report.missingRanks.length, report.unusedRanks.length];
  if (missing + unused === 0) return [];
  const outcome = missing > 0 ? `${missing} kept what they had` : `that of ${unused} was left unused`;
  return [`extra state was saved by ${saved.length} ranks and loaded on ${size}, so ${outcome}`];
}
