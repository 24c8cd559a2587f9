/**
 * Convert, reshard, save and load the checkpoints of large-model training.
 *
 * @packageDocumentation
 */

export type { Resources } from "./engine/budget.ts";
export type { Progress } from "./engine/execute.ts";
export { type ErrorCode, type ErrorDetails, RestitchError } from "./errors.ts";
export type { OutputFormat } from "./frameworks/registry.ts";
export type { FormatOptions } from "./frameworks/writer.ts";
export type { Rule, RuleOptions, RuleParts } from "./models/rules/rule.ts";
export { type Checkpoint, type OpenOptions, open } from "./operations/checkpoint.ts";
export type { CommitOptions } from "./operations/commit.ts";
export { type ConvertOptions, type ConvertResult, convert } from "./operations/convert.ts";
export type { AxisRange, LazyTensor, ReadDataOptions } from "./operations/lazy-tensor.ts";
export type { Selection } from "./operations/select.ts";
export type { Omission } from "./state/report.ts";
export type { TensorData, TypedArray } from "./tensor/data.ts";
export type { DType, FloatDType } from "./tensor/dtype.ts";
