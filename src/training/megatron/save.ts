// One rank's files of a step in Megatron's `torch` format.

import type { ProcessGroup } from "../../comm/process-group.ts";
import { call, dict, float, type PyDict, PyGlobal, type PyValue } from "../../encodings/pickle/values.ts";
import type { OutputFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { Args } from "../../formats/megatron/args.ts";
import { DISTRIB_OPTIM_FILE } from "../../formats/megatron/distrib-optim.ts";
import { MODEL_FILE } from "../../formats/megatron/files.ts";
import { chained, layerWiseFileName } from "../../formats/megatron/indexed-optim.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import { torchArchive } from "../../formats/torch/write.ts";
import { nameOf } from "../../state/entry.ts";
import type { MemoryRange } from "../../storage/bytes.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { agreeOnRoot, disagreements } from "../root.ts";
import { assertIteration, assertSameIteration, digest } from "../save/capture.ts";
import type { StepFiles } from "../save/commit.ts";
import { extraStateFiles } from "../save/dcp-step.ts";
import type { BufferPool } from "../save/pool.ts";
import type { Replica, ReplicaComparer } from "../save/replicas.ts";
import { EXTRA_STATE, isPlainObject, leavesOf, type State, type ValueLeaf } from "../state/leaves.ts";
import { tensorIn } from "../state/shard.ts";
import { toPython } from "../state/to-python.ts";
import type { DistributedOptimizerState } from "./distributed-state.ts";
import { flatArgsOf, flatLayoutOf, gatherBuffers, type MemoryOf } from "./flat-file.ts";
import type { Grid } from "./grid.ts";
import { formatShare, ownershipOf } from "./layer-wise-file.ts";
import { chainedOptimizers, isForExperts, type Parts, partsOf } from "./parts.ts";
import { RemoteMemory, whileServing } from "./remote-memory.ts";

const ORDERED_DICT = new PyGlobal("collections", "OrderedDict");

export interface SaveContext {
  readonly group: ProcessGroup;
  readonly grid: Grid;
  /** The ranks with this one's dense parameters, and those with its experts. */
  readonly sharers: { readonly dense: ProcessGroup; readonly expert: ProcessGroup };
  /** The Python values that the last load found, by name. They say which types to save. */
  readonly loaded: ReadonlyMap<string, PyValue>;
  readonly replicas: ReplicaComparer;
  /** Set if the files may not refer to the state. */
  readonly pool: BufferPool | undefined;
}

export function groupName(index: number): string {
  return `optimizer.param_groups.${index}`;
}

export const SCALER_KEY = "grad_scaler";

export async function captureRank(state: State, iteration: Iteration, context: SaveContext): Promise<StepFiles<null>> {
  const { group, grid, sharers, loaded } = context;
  const remote = { dense: new RemoteMemory(sharers.dense), expert: new RemoteMemory(sharers.expert) };
  const { parts, files, replicas } = await group.collectively("reading the state", () => {
    assertIteration(iteration);
    const parts = partsOf(state, grid, iteration === "release" ? ["args"] : undefined);
    const memoryOf = takeMemory(parts, context);
    const convert = ({ name, path, value }: Omit<ValueLeaf, "assign">): PyValue =>
      toPython(value, path, loaded.get(name));
    const options = parts.groups.map(({ params: _, ...value }, index) => {
      return convert({ name: groupName(index), path: ["optimizer", "param_groups", index], value }) as PyDict;
    });

    const scalers = chainedOptimizers(parts).map(({ gradScaler }) => formatScaler(gradScaler));
    const withScalers = (chain: PyDict[]): PyValue =>
      chained(chain.map((it, at) => (scalers[at].size > 0 ? it.set(SCALER_KEY, scalers[at]) : it)));

    const contents = new Map<string, PyValue>();
    let optimizer: PyValue | undefined;
    if (parts.layerWise) {
      optimizer = withScalers(formatShare(parts.layerWise, options, memoryOf));
      contents.set(layerWiseFileName(grid.rank.dp), optimizer);
    } else if (parts.distributed.length > 0) {
      const gathered = parts.distributed.map((it) =>
        gatherBuffers(it, remote[isForExperts(it) ? "expert" : "dense"], memoryOf),
      );
      if (grid.isFirst) contents.set(DISTRIB_OPTIM_FILE, chained(gathered));
      optimizer = withScalers(
        parts.distributed.map((it) => settingsOf(it, options.splice(0, it.options.paramGroups.length))),
      );
    }
    if (grid.isFirst) {
      const file: PyDict = new Map(parts.others.map((leaf) => [leaf.name, convert(leaf)]));
      if (optimizer) file.set("optimizer", optimizer);
      if (optimizer || file.has("args")) file.set("args", argsOf(file, parts, grid));
      file.set("checkpoint_version", float(3)).set("iteration", iteration === "release" ? 0 : iteration);
      contents.set(MODEL_FILE, new Map([...file, ...modelsOf(parts, memoryOf, convert)]));
    }
    const { extraState } = parts.leaves;
    const extra = extraState && convert({ ...extraState, name: EXTRA_STATE, path: [EXTRA_STATE] });
    const own = Array.from(contents, ([name, value]): OutputFile => {
      return { name: `${grid.folder}/${name}`, segments: torchArchive(value, () => name) };
    });
    return { parts, replicas: plainOptimizer(parts, grid), files: [...extraStateFiles(extra, group), ...own] };
  });
  await agreeOnRoot(group, "starting a save", summarize(parts, grid, iteration), assertAlike);
  const hint = "Keep state that is shared out in a DistributedOptimizerState or a LayerWiseOptimizerState";
  await context.replicas.assertAlike(group, replicas, hint);
  return { files, share: null, finalFiles: () => [], around: (write) => whileServing(Object.values(remote), write) };
}

/** An optimizer of neither class is saved by the first of the ranks that share a folder. */
function plainOptimizer({ others }: Parts, grid: Grid): Replica[] {
  const optimizer = others.find(({ name }) => name === "optimizer");
  if (!optimizer || grid.ranksOfFolder().length === 1) return [];
  return leavesOf({ chain: optimizer.value }).tensors.flatMap(({ path, parts }) => {
    const name = nameOf(["optimizer", ...path.slice(1)]);
    return parts.map(({ tensor }) => ({
      name,
      key: `${grid.folder} ${name}`,
      tensor,
    }));
  });
}

/** Megatron takes the scale only as a tensor. */
function formatScaler(scaler: Record<string, unknown>): PyDict {
  const asTensor = typeof scaler.scale === "number" && { scale: Float32Array.of(scaler.scale) };
  return toPython({ ...scaler, ...asTensor }, ["optimizer", SCALER_KEY]) as PyDict;
}

/** Readers tell a stub by its having no group, and the experts' optimizer by its groups. */
function settingsOf(optimizer: DistributedOptimizerState, options: PyDict[]): PyDict {
  const groups = options.length > 0 ? options : [dict({})];
  if (isForExperts(optimizer)) for (const group of groups) group.set("is_expert_parallel", true);
  return dict({ optimizer: dict({ param_groups: groups }) });
}

function takeMemory({ leaves, distributed, layerWise }: Parts, { grid, pool }: SaveContext): MemoryOf {
  if (!pool) return (array) => array;
  const arrays: MemoryRange[] = [
    ...(grid.isFirst ? leaves.tensors : []).flatMap(({ parts }) => parts.map(({ memory }) => memory)),
    ...distributed.flatMap(({ buckets }) => buckets.flatMap(({ slice }) => Object.values(slice))),
    ...(layerWise?.owned ?? []).flatMap(({ state }) => Object.values(state)),
  ];
  const copies = new Map(pool.copy(arrays).map((copy, index) => [arrays[index], copy]));
  return (array) => copies.get(array) as ReturnType<MemoryOf>;
}

function modelsOf({ chunks, leaves }: Parts, memoryOf: MemoryOf, convert: (leaf: ValueLeaf) => PyValue): PyDict {
  const models = new Map(chunks.map((key) => [key, Object.assign(call(ORDERED_DICT), { entries: new Map() })]));
  const add = ([chunk, ...path]: ValueLeaf["path"], value: PyValue): unknown =>
    path.length > 0 && models.get(chunk as string)?.entries.set(nameOf(path), value);
  for (const { path, dtype, shape, parts } of leaves.tensors)
    add(path, parts.length > 0 ? tensorIn(memoryOf(parts[0].memory), dtype, shape) : new Tensor(dtype, shape, []));
  for (const leaf of leaves.values) add(leaf.path, convert(leaf));
  return models;
}

/** The job's own, with all that describes these files set to match them. */
function argsOf(file: PyDict, { chunks, others, distributed, layerWise }: Parts, grid: Grid): PyValue {
  if (others.some(({ name, value }) => name === "args" && !isPlainObject(value)))
    throw new RestitchError("invalid", "`args` must be a plain object");
  const bucketed = distributed.find(({ options }) => Number.isFinite(options.bucketSize));
  if (bucketed && grid.rank.pp > 0)
    throw new RestitchError("invalid", "Megatron has a bucketSize on the first pipeline rank only: leave it out here");
  const fields = {
    ...grid.args(chunks.length),
    ...(distributed.length > 0 && flatArgsOf(distributed[0])),
    ...(distributed.length > 0 && { use_layer_wise_distributed_optimizer: false }),
    ...(layerWise && { use_layer_wise_distributed_optimizer: true, use_layer_wise_param_layout: false }),
    ...(file.has("optimizer") && !layerWise && distributed.length === 0 && { use_distributed_optimizer: false }),
    ckpt_format: "torch",
    use_dist_ckpt: false,
    no_save_optim: !file.has("optimizer"),
    no_save_rng: !file.has("rng_state"),
  };
  return new Args(file.get("args")).with(fields).toNamespace();
}

interface Summary {
  readonly iteration: Iteration;
  /** By a name for each set of ranks that this one is in, what they must have alike. */
  readonly layouts: [string, string][];
}

function summarize({ distributed, layerWise, leaves }: Parts, grid: Grid, iteration: Iteration): Summary {
  const flat = (forExperts: boolean): string[] =>
    distributed.filter((it) => isForExperts(it) === forExperts).map(flatLayoutOf);
  const layouts: Summary["layouts"] = [
    [
      `their optimizer's parameters or options${grid.place()}`,
      digest(`${flat(false)} ${layerWise && ownershipOf(layerWise)}`),
    ],
    [`their expert optimizer's parameters or options${grid.place(true)}`, digest(flat(true).join())],
    ["having extraState", String(leaves.extraState !== undefined)],
  ];
  return { iteration, layouts };
}

function assertAlike(all: Summary[]): void {
  assertSameIteration(all);
  for (const [what, ranks] of disagreements(all.map(({ layouts }) => layouts))) {
    throw new RestitchError("invalid", `${ranks} differ in ${what}`);
  }
}
