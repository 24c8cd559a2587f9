// Several checkpoints of one model, as one whose weights are their average.
import { groupBy } from "../collections.ts";
import { type Blend, blended } from "../engine/computed.ts";
import { RestitchError } from "../errors.ts";
import { withoutWrappers } from "../models/weights.ts";
import { option } from "../option-names.ts";
import { AliasMap } from "../state/aliases.ts";
import type { ValueCheck } from "../state/checks.ts";
import type { Entry, TensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import { parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { formatShape, sameShape } from "../tensor/box.ts";
import { type DType, isFloat, isNarrowFloat } from "../tensor/dtype.ts";
import { cast, sameElements, type Tensor } from "../tensor/tensor.ts";

/** A source, and those of its tensors that are to be averaged. */
export interface Term {
  readonly snapshot: Snapshot;
  readonly weights: readonly TensorEntry[];
}

const COUNTER = /(^|[._])(num_batches_tracked|steps?|counts?|counter|tokens_per_expert)$/;

/** For each weight of the last source, that weight in every source; or else why they do not pair up. */
export function matchWeights(terms: readonly Term[]): TensorEntry[][] | RestitchError {
  const inModel = (entry: Entry): string => withoutWrappers(parameterOf(entry));
  // Where a source holds several models, only whole names tell them apart.
  const isOneModel = terms.every(({ weights }) => groupBy(weights, inModel).size === weights.length);
  const named = terms.map(({ weights }) => new Map(weights.map((it) => [isOneModel ? inModel(it) : it.name, it])));
  const [last, { origin, transposedLinear }] = [named[named.length - 1], terms[terms.length - 1].snapshot];
  for (const [index, { snapshot }] of terms.entries()) {
    const misfit = (reason: string, tensor?: string): RestitchError =>
      new RestitchError("invalid", reason, {
        file: snapshot.origin,
        tensor,
        hint: tensor && `Average checkpoints of one model, or leave it out with ${option("exclude")}`,
      });
    for (const [key, { name, value }] of last) {
      const own = named[index].get(key);
      if (!own) return misfit(`it is not here, but ${origin} has it`, name);
      if (sameShape(own.value.shape, value.shape)) continue;
      const shapes = `${formatShape(own.value.shape)} here, and ${formatShape(value.shape)} in ${origin}`;
      return misfit(`its shape is ${shapes}`, own.name);
    }
    for (const [key, { name }] of named[index]) if (!last.has(key)) return misfit(`${origin} does not have it`, name);
    if (!snapshot.transposedLinear !== !transposedLinear)
      return misfit(`its Linear weights are the transposes of those in ${origin}`);
  }
  return Array.from(last.keys(), (key) => named.map((weights) => weights.get(key) as TensorEntry));
}

/** The last source, with each of `matched` averaged. Unless `willCast`, that is rounded to the sources' dtype. */
export function averaged(
  terms: readonly Term[],
  matched: readonly TensorEntry[][],
  { blend, willCast, report }: { blend: Blend; willCast: boolean; report: Report },
): Snapshot {
  const { snapshot } = terms[terms.length - 1];
  const checks: ValueCheck[] = [];
  const values = new Map<string, Tensor>();
  const tied = new AliasMap<{ parts: Tensor[]; value: Tensor }>();
  for (const versions of matched) {
    const { name, value: last } = versions[versions.length - 1];
    const parts = versions.map(({ value }) => value);
    const other = parts.findIndex(({ dtype }) => dtype !== last.dtype);
    // Sums are made in float32, which would silently round float64.
    const isTooWide = last.dtype === "float64" && other < 0 && !willCast;
    if (!isTooWide && parts.every(({ dtype }) => isFloat(dtype))) {
      if (parts.length === 1) continue;
      if (last.dtype === "float64") report.warn("float64 weights were averaged in float32");
      if (other >= 0 && !willCast)
        report.warn("weights whose dtype differs between the sources are written as float32");
      const alias = tied.get(last);
      const isTied = alias?.parts.every((part, index) => sameElements(part, parts[index]));
      const dtype = willCast || other >= 0 ? "float32" : last.dtype;
      const value = alias && isTied ? alias.value : cast(blended(name, parts, blend), dtype);
      values.set(name, tied.add(last, { parts, value }).value);
    } else if (other >= 0) {
      const reason = `it is ${parts[other].dtype} here, and ${last.dtype} in ${snapshot.origin}`;
      throw new RestitchError("invalid", reason, { file: terms[other].snapshot.origin, tensor: name });
    } else if (!isCounter(name, last)) {
      for (const [index, part] of parts.slice(0, -1).entries()) {
        const failure = (where: string): RestitchError =>
          unequal(name, last.dtype, `${where} from ${snapshot.origin}`, terms[index].snapshot.origin);
        checks.push({ guards: [name], equal: [part, last], failure });
      }
    }
  }
  const entries = snapshot.entries.map((entry) => ({ ...entry, value: values.get(entry.name) ?? entry.value }));
  return { ...snapshot, entries, checks };
}

function isCounter(name: string, { dtype, count }: Tensor): boolean {
  return /^u?int/.test(dtype) && (count === 1 || COUNTER.test(name));
}

function unequal(tensor: string, dtype: DType, where: string, file: string): RestitchError {
  const otherwise = dtype === "float64" ? `, or average in float32 with ${option("dtype", "float32")}` : "";
  const hint = isNarrowFloat(dtype)
    ? `Convert each source with ${option("dequantize")} first`
    : `Leave it out with ${option("exclude")}${otherwise}`;
  return new RestitchError("invalid", `it differs ${where}, and ${dtype} cannot be averaged`, { file, tensor, hint });
}
