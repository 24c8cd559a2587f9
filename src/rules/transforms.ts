// What each verb does to tensors. None moves a byte.
import { interleavedRows, plusProduct } from "../engine/computed.ts";
import { canCast } from "../engine/kernels/index.ts";
import { RestitchError } from "../errors.ts";
import { ones, zeros } from "../storage/zeros.ts";
import { formatShape, type Shape, sameShape, volume } from "../tensor/box.ts";
import { concat, narrow, reshape, split, stack } from "../tensor/compose.ts";
import { type FloatDType, isFloat } from "../tensor/dtype.ts";
import { mergeAxes, permute, splitAxis } from "../tensor/primitives.ts";
import { cast, type Tensor } from "../tensor/tensor.ts";
import { type CompiledRule, paddedLength } from "./compile.ts";

/** From this many rows in each part, a piece for every row costs more than letting the engine interleave them. */
const MANY_ROWS = 1024;

function invalid(reason: string): RestitchError {
  return new RestitchError("invalid", reason);
}

function axisOf({ axis = 0 }: CompiledRule, { shape }: Tensor, extraAxes = 0): number {
  const axes = shape.length + extraAxes;
  if (axis < -axes || axis >= axes) throw invalid(`shape ${formatShape(shape)} has no axis ${axis}`);
  return (axis + axes) % axes;
}

function proportionsOf({ sizes, count }: CompiledRule): readonly number[] | undefined {
  return sizes ?? (count === undefined ? undefined : new Array(count).fill(1));
}

function shares(length: number, proportions: readonly number[]): number[] {
  const total = proportions.reduce((sum, each) => sum + each, 0);
  return proportions.map((each) => (length * each) / total);
}

/** How many tensors a split or an unstack makes of this one. */
export function countParts(rule: CompiledRule, tensor: Tensor): number {
  if (!rule.index) return rule.to.length;
  return proportionsOf(rule)?.length ?? tensor.shape[axisOf(rule, tensor)];
}

export function cut(rule: CompiledRule, tensor: Tensor, count: number): Tensor[] {
  const axis = axisOf(rule, tensor);
  const length = tensor.shape[axis];
  const proportions = rule.sizes ?? new Array<number>(count).fill(1);
  if (rule.verb === "unstack") {
    if (length !== count) throw invalid(`axis ${axis} of shape ${formatShape(tensor.shape)} is not ${count} long`);
    return split(tensor, axis, proportions).map((part) => reshape(part, tensor.shape.toSpliced(axis, 1)));
  }
  const { groups = 1 } = rule;
  const lengths = shares(length / groups, proportions);
  if (!lengths.every(Number.isInteger)) {
    const parts = `${groups > 1 ? `${groups} groups of ` : ""}parts in proportion ${proportions.join(":")}`;
    throw invalid(`axis ${axis} of shape ${formatShape(tensor.shape)} does not divide into ${parts}`);
  }
  if (groups === 1) return split(tensor, axis, lengths);
  return split(splitAxis(tensor, axis, groups, length / groups), axis + 1, lengths).map((it) => mergeAxes(it, axis));
}

export function join(rule: CompiledRule, parts: readonly Tensor[], name: string): Tensor {
  if (rule.verb === "stack") return stack(parts, axisOf(rule, parts[0], 1));
  const axis = axisOf(rule, parts[0]);
  const joined = concat(parts, axis);
  const lengths = parts.map(({ shape }) => shape[axis]);
  const proportions = proportionsOf(rule);
  if (proportions && !sameShape(lengths, shares(joined.shape[axis], proportions))) {
    throw invalid(`the parts are ${lengths.join(", ")} long, which is not in proportion ${proportions.join(":")}`);
  }
  const { groups = 1 } = rule;
  if (groups === 1) return joined;
  if (lengths.some((length) => length % groups !== 0)) {
    throw invalid(`parts that are ${lengths.join(", ")} long do not divide into ${groups} groups`);
  }
  if (axis === 0 && groups >= MANY_ROWS && joined.shape.length <= 2 && lengths.every((length) => length === groups)) {
    const matrices = parts.map((part) => reshape(part, [groups, part.shape[1] ?? 1]));
    return reshape(interleavedRows(name, matrices), joined.shape);
  }
  const grouped = parts.map((part, index) => splitAxis(part, axis, groups, lengths[index] / groups));
  return mergeAxes(concat(grouped, axis + 1), axis);
}

/** The verbs that make one tensor of one. */
export function change(rule: CompiledRule, tensor: Tensor): Tensor {
  const { verb, was } = rule;
  if (verb === "transpose") return permute(tensor, rule.order ?? [...tensor.shape.keys()].reverse());
  if (verb === "reshape") {
    if (typeof was === "object" && !sameShape(resolved(was, tensor), tensor.shape)) {
      throw invalid(`its shape is ${formatShape(tensor.shape)}, and the rule expects ${formatShape(was)}`);
    }
    return reshape(tensor, resolved(rule.shape as Shape, tensor));
  }
  if (verb === "cast") {
    const dtype = rule.dtype as FloatDType;
    if (was !== undefined && was !== tensor.dtype) throw invalid(`it is ${tensor.dtype}, and the rule expects ${was}`);
    if (!isFloat(tensor.dtype) || !canCast(tensor.dtype, dtype))
      throw invalid(`${tensor.dtype} cannot be cast by a rule`);
    return cast(tensor, dtype);
  }
  const axis = axisOf(rule, tensor);
  const from = tensor.shape[axis];
  const to = paddedLength(rule, from);
  if (was !== undefined && was !== from) throw invalid(`axis ${axis} is ${from} long, and the rule expects ${was}`);
  if (verb === "pad" ? to < from : to > from)
    throw invalid(`axis ${axis} is ${from} long, so no ${verb} makes it ${to}`);
  if (to <= from) return narrow(tensor, axis, 0, to);
  return concat([tensor, zeros(tensor.dtype, tensor.shape.with(axis, to - from))], axis);
}

/** The sum is worked out in float32, and rounded to the tensor's dtype. */
export function plusConstant(name: string, tensor: Tensor, value: number): Tensor {
  const { dtype, shape, count } = tensor;
  if (!isFloat(dtype) || dtype === "float64") throw invalid(`a rule cannot add to ${dtype}`);
  if (count === 0) return tensor;
  const columns = shape.at(-1) ?? 1;
  const rows = count / columns;
  const sum = plusProduct(name, reshape(tensor, [rows, columns]), ones([rows, 1]), ones([1, columns]), value);
  return reshape(cast(sum, dtype), shape);
}

/** Fills in a length given as -1. */
function resolved(shape: Shape, { count, shape: from }: Tensor): Shape {
  const rest = count / volume(shape.filter((length) => length >= 0));
  if (shape.includes(-1) && !Number.isInteger(rest)) {
    throw invalid(`shape ${formatShape(from)} does not fit ${formatShape(shape)}`);
  }
  return shape.map((length) => (length < 0 ? rest : length));
}
