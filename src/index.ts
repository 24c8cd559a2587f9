/**
 * Convert, reshard, save and load the checkpoints of large-model training.
 *
 * @packageDocumentation
 */

export type { Finding, FindingKind } from "./checks/findings.ts";
export { initProcessGroup } from "./comm/init.ts";
export { runRanks } from "./comm/local.ts";
export type { ProcessGroup, ProcessGroupOptions, Transfer } from "./comm/process-group.ts";
export type { Progress } from "./engine/execute.ts";
export { type ErrorCode, RestitchError } from "./errors.ts";
export type { OutputFormat } from "./formats/registry.ts";
export type { Naming } from "./models/naming.ts";
export { type AverageOptions, type AverageResult, average } from "./operations/average.ts";
export { type Checkpoint, type OpenOptions, open } from "./operations/checkpoint.ts";
export { type ConvertOptions, type ConvertResult, convert } from "./operations/convert.ts";
export type { Difference } from "./operations/diff/difference.ts";
export { type DiffOptions, type DiffResult, diff } from "./operations/diff.ts";
export { type Importer, registerImporter } from "./operations/import/importers.ts";
export type { ImportContext, ImportOptions, ImportResult } from "./operations/import/options.ts";
export { importCheckpoint, prepareCheckpoint } from "./operations/import.ts";
export {
  type LatestOptions,
  type LatestResult,
  latest,
  type RunStep,
} from "./operations/latest.ts";
export type { LazyTensor } from "./operations/lazy-tensor.ts";
export { type PruneOptions, type PruneResult, prune } from "./operations/prune.ts";
export { type RepairOptions, type RepairResult, repair } from "./operations/repair.ts";
export { type ListedStep, type StepsOptions, type StepsResult, steps } from "./operations/steps.ts";
export { type VerifyOptions, type VerifyResult, verify } from "./operations/verify.ts";
export { type WatchedStep, type WatchOptions, type WatchResult, watch } from "./operations/watch.ts";
export type { Rule } from "./rules/rule.ts";
export type { Alarm } from "./runs/alarms.ts";
export type { TensorStatistics } from "./runs/statistics.ts";
export type { AllowKind } from "./state/allow.ts";
export type { Omission } from "./state/report.ts";
export type {
  CreateOptions,
  FileInfo,
  PartSink,
  Storage,
} from "./storage/storage.ts";
export type { Box } from "./tensor/box.ts";
export type { TensorData, TypedArray } from "./tensor/data.ts";
export type { DType, FloatDType } from "./tensor/dtype.ts";
export { type MeshLayout, meshBox } from "./tensor/layouts/mesh.ts";
export type { ByteReader } from "./tensor/source.ts";
export { Checkpointer, type CheckpointerOptions, type PendingSave, type SaveOptions } from "./training/checkpointer.ts";
export type { LoadOptions, LoadResult } from "./training/load/options.ts";
export { DistributedOptimizerState } from "./training/megatron/distributed-state.ts";
export type { DistributedOptimizerOptions, OptimizerBucket } from "./training/megatron/flat-state.ts";
export type { Parallelism } from "./training/megatron/grid.ts";
export {
  type ChainedOptimizer,
  type LayerWiseOptimizerOptions,
  LayerWiseOptimizerState,
} from "./training/megatron/layer-wise-state.ts";
export type { MegatronParameter, OwnedState } from "./training/megatron/parameters.ts";
export type { Communicator, ReshardBatch } from "./training/reshard/communicator.ts";
export {
  planReshard,
  type ReadItem,
  type ReshardOptions,
  type ReshardPlan,
  reshard,
} from "./training/reshard/reshard.ts";
export type { State, Stateful } from "./training/state/leaves.ts";
export { joinShards, type Shard, type ShardLayout, type ShardPart, shard } from "./training/state/shard.ts";
