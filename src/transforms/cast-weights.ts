import { canCast } from "../engine/kernels/index.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type Entry, isTensorEntry } from "../state/entry.ts";
import { MASTER, parametersOf } from "../state/optimizer.ts";
import type { Report } from "../state/report.ts";
import { stateEntry } from "../state/resumable.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { FLOAT_DTYPES, isFloat, isNarrowFloat } from "../tensor/dtype.ts";
import { cast } from "../tensor/tensor.ts";
import { keptInFloat32 } from "./keep-float32.ts";
import { weightTest } from "./select.ts";

/** The names under which GPTQ, AWQ, bitsandbytes and compressed-tensors store a weight's integers. */
const QUANTIZED = /(^|\.)q?weight(_packed)?$/;

const moduleOf = (name: string): string => name.slice(0, name.lastIndexOf(".") + 1);

/** Tells what says how to decode integer weights, such as scales: all but the bias in such a weight's module. */
function quantizerTest(source: readonly Entry[]): (name: string) => boolean {
  const holders = new Set<string>();
  for (const { name, value } of source.filter(isTensorEntry))
    if (/^u?int/.test(value.dtype) && QUANTIZED.test(name)) holders.add(moduleOf(name)).add(`${name}.`);
  return (name) => holders.has(moduleOf(name)) && !/(^|\.)bias$/.test(name);
}

/** Makes each trained float32 weight its own master where it has none, so that a cast loses nothing. */
export function withMasters(snapshot: Snapshot): Snapshot {
  const masters = [...parametersOf(snapshot)]
    .filter(([, { weight, rounded, state }]) => !rounded && state.size > 0 && weight.value.dtype === "float32")
    .map(([parameter, { weight }]) => stateEntry(parameter, MASTER, weight.value));
  return { ...snapshot, entries: [...snapshot.entries, ...masters] };
}

/** Casts the floating weights. `source` is the checkpoint before selection: excluding scales does not make them moot. */
export async function castWeights(
  snapshot: Snapshot,
  dtype: string,
  source: readonly Entry[],
  report: Report,
): Promise<Snapshot> {
  if (!isFloat(dtype)) {
    throw new RestitchError("invalid", `weights cannot be cast to ${dtype}`, {
      hint: `Choose from ${FLOAT_DTYPES.join(", ")}`,
    });
  }
  const counts = weightTest(source);
  const isQuantizer = quantizerTest(source);
  const scales = source.filter((entry) => isTensorEntry(entry) && /scale/i.test(entry.name));
  if (!snapshot.entries.some(counts))
    report.warn(`${option("dtype")} changes only the model's weights, and there are none`);
  const kept = await keptInFloat32(snapshot, dtype);
  const entries = snapshot.entries.map((entry) => {
    if (!isTensorEntry(entry) || !counts(entry)) return entry;
    const from = entry.value.dtype;
    if (isFloat(from) && isQuantizer(entry.name)) {
      report.warn(`${option("dtype")} left the integer-quantized weights and their scales as they are`);
      return entry;
    }
    if (isNarrowFloat(from)) {
      const beside = scales.filter(({ name }) => name !== entry.name && name.startsWith(moduleOf(entry.name)));
      const scale = beside.find(({ name }) => name.startsWith(entry.name)) ?? beside[0];
      if (scale) {
        const reason = `it is ${from}, scaled by ${JSON.stringify(scale.name)}, and a bare cast would destroy it`;
        const hint = `Add ${option("dequantize")} to apply the scales, or leave out ${option("dtype")} to keep weights and scales as they are`;
        throw new RestitchError("invalid", reason, { file: snapshot.origin, tensor: entry.name, hint });
      }
      if (!canCast(from, dtype)) report.warn(`${from} tensors cannot be cast, and stay as they are`);
    }
    return (isFloat(from) || isNarrowFloat(from)) && canCast(from, dtype)
      ? { ...entry, value: cast(entry.value, kept.has(entry) ? "float32" : dtype) }
      : entry;
  });
  return { ...snapshot, entries };
}
