// A load from Megatron's `torch` format, at the model-parallel degrees of the save and at any DP.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { attributesOf, entriesOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { EXTRA_STATE_FOLDER } from "../../formats/extra-state.ts";
import { Args } from "../../formats/megatron/args.ts";
import { MODEL_FILE, RANK_FOLDER } from "../../formats/megatron/files.ts";
import { rankFolderName, savingRanks } from "../../formats/megatron/ranks.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { findStep } from "../../runs/find-step.ts";
import { entryAt } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { Place } from "../../storage/place.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { Problems } from "../holdings.ts";
import { assertNothingDropped } from "../load/dropped.ts";
import { finishLoad, type Loaded } from "../load/load.ts";
import { match, type Wanted, type WantedKind } from "../load/match.ts";
import { isModelOnly, type LoadOptions, type LoadSettings } from "../load/options.ts";
import { type Delivery, readOwn } from "../load/sources.ts";
import { hasTransforms } from "../load/transform.ts";
import { type Outline, wantedValues } from "../load/wanted.ts";
import { agreeOnRoot, onRoot } from "../root.ts";
import type { State } from "../state/leaves.ts";
import type { Grid } from "./grid.ts";
import { planOptimizerLoad } from "./load-optimizer.ts";
import { openRankFolders } from "./open-step.ts";
import { MODEL_KEY, type Parts, partsOf } from "./parts.ts";

const CONVERT_FIRST = "Convert it first, with `restitch convert --to megatron-torch`";
/** A save sets these by itself, so a state that lacks them has left nothing unused. */
const OWN_KEYS = ["iteration", "checkpoint_version", "args"];

export async function loadRank(
  group: ProcessGroup,
  grid: Grid,
  place: Place,
  state: State,
  options: LoadSettings,
): Promise<Loaded> {
  const chosen = await onRoot(group, "finding the checkpoint", () => chooseStep(place, options));
  const { below, ...outline } = await group.broadcast(chosen);
  outline.iteration ??= options.assumedIteration;
  const step = new Place(place.storage, place.path + below);
  const modelOnly = isModelOnly(outline.iteration, options);

  const { parts, folder, modelFile, ...own } = await group.collectively("matching the state", async () => {
    const parts = partsOf(state, grid, modelOnly ? [] : undefined);
    const listing = await step.listIfFolder();
    assertSameFolders(
      [...listing.keys()].filter((name) => RANK_FOLDER.test(name)),
      grid,
      step,
    );
    const folder = step.child(grid.folder);
    const origin = folder.child(MODEL_FILE).path;
    const modelFile = entriesOf(await readTorchFile(await folder.child(MODEL_FILE).open())) ?? new Map();
    assertSameStages(modelFile, parts, grid, origin);
    const sideFiles = await openSideFiles(step, listing, () => false, [EXTRA_STATE_FOLDER]);
    const stored = { format: "megatron-torch", origin, sideFiles };
    return { parts, folder, modelFile, ...(await readModelFile(group, grid, modelFile, stored, parts, options)) };
  });
  const optimizer = await planOptimizerLoad(group, parts, { grid, folder, modelFile }, options);

  const notes = { missing: own.missing, unused: own.unused, warnings: optimizer.warnings };
  const [missing, unused, warnings] = await agreeOnRoot(group, "matching the state", notes, (all) =>
    (["missing", "unused", "warnings"] as const).map((kind) => [...new Set(all.flatMap((rank) => rank[kind]))]),
  );
  const leaves = { ...parts.leaves, values: [...parts.leaves.values, ...parts.others, ...optimizer.leaves] };
  const delivery: Delivery = {
    ...own.delivery,
    values: new Map([...own.delivery.values, ...optimizer.values]),
    reads: [...own.delivery.reads, ...optimizer.move.reads()],
    fill: (reading) => own.delivery.fill(reading).then(() => optimizer.move.run(reading)),
  };
  const verdict = { missing: [...missing, ...optimizer.missing], unused: [...unused, ...optimizer.unused] };
  return finishLoad(
    group,
    leaves,
    delivery,
    { ...outline, ...verdict, warnings: [...outline.warnings, ...warnings] },
    options,
  );
}

/** `below` leads from `place` to the step, since ranks may reach the run folder by different paths. */
async function chooseStep(place: Place, options: LoadOptions): Promise<Omit<Outline, "rank"> & { below: string }> {
  if ((options.readers ?? "all") !== "all")
    throw new RestitchError("unsupported", `in the megatron-torch format, readers cannot be "${options.readers}"`);
  if (hasTransforms(options))
    throw new RestitchError("unsupported", "rank folders are loaded under their own names", { hint: CONVERT_FIRST });
  const { origin, iteration, warnings = [] } = await findStep(place, options, openRankFolders);
  return { below: origin.slice(place.path.length), origin, iteration, warnings };
}

function assertSameFolders(found: readonly string[], { degrees }: Grid, step: Place): void {
  const own = savingRanks(degrees).map((rank) => rankFolderName(rank, degrees));
  if (found.length === own.length && own.every((name) => found.includes(name))) return;
  const reason = `its ${found.length} rank folders are not those of TP ${degrees.tp}, PP ${degrees.pp} and EP ${degrees.ep}`;
  throw new RestitchError("invalid", reason, { file: step.path, hint: CONVERT_FIRST });
}

/** Layers and experts are numbered within a rank, so at other degrees the same names would mean other weights. */
function assertSameStages(modelFile: PyDict, { chunks }: Parts, { degrees }: Grid, file: string): void {
  const args = new Args(modelFile.get("args"));
  const pairs = {
    "virtual stages": [[...modelFile.keys()].filter((key) => MODEL_KEY.test(String(key))).length, chunks.length],
    "pipeline ranks": [args.number("pipeline_model_parallel_size") ?? degrees.pp, degrees.pp],
    "expert ranks": [args.number("expert_model_parallel_size") ?? degrees.ep, degrees.ep],
  };
  for (const [what, [stored, own]] of Object.entries(pairs)) {
    if (stored !== own)
      throw new RestitchError("invalid", `it has ${stored} ${what}, and the job ${own}`, { file, hint: CONVERT_FIRST });
  }
}

async function readModelFile(
  group: ProcessGroup,
  grid: Grid,
  modelFile: PyDict,
  stored: Omit<Snapshot, "entries">,
  { chunks, leaves, others, distributed, layerWise }: Parts,
  options: LoadSettings,
): Promise<{ delivery: Delivery; missing: string[]; unused: string[] }> {
  const wanted: Wanted = new Map<string, WantedKind>([
    ...leaves.tensors.map((leaf) => [leaf.name, leaf] as const),
    ...wantedValues(leaves.values),
  ]);
  const entries = chunks
    .flatMap((key) =>
      Array.from(entriesOf(modelFile.get(key)) ?? [], ([name, value]) => {
        const role = value instanceof Tensor ? ({ kind: "weight", parameter: String(name) } as const) : undefined;
        return entryAt([key, String(name)], value, role);
      }),
    )
    .filter(({ name, value }) => value !== null || wanted.has(name));
  const snapshot = { ...stored, entries };
  const { missing, ...matched } = await match(wanted, snapshot, options);
  const view = { snapshot, ...matched };
  if (options.strict ?? true) await assertNothingDropped(view, leaves.collections, options);
  const delivery = readOwn(group, view, leaves, options);

  const values = new Map<string, PyValue>(delivery.values);
  const problems = new Problems();
  for (const { name } of others) {
    const value = modelFile.get(name);
    // The degrees are the job's, and not the checkpoint's.
    if (name === "args" && value)
      values.set(name, attributesOf(new Args(value).with(grid.args(chunks.length)).toNamespace()) ?? null);
    else if (value !== undefined) values.set(name, value);
    else if (options.strict === false) missing.push(name);
    else problems.addMissing(name);
  }
  problems.throwIfAny(stored.origin);
  const taken = [
    ...OWN_KEYS,
    ...chunks,
    ...values.keys(),
    ...(layerWise || distributed.length > 0 ? ["optimizer"] : []),
  ];
  const left = [...modelFile.keys()].map(String).filter((key) => !taken.includes(key));
  return { delivery: { ...delivery, values }, missing, unused: [...view.unused.map(({ name }) => name), ...left] };
}
