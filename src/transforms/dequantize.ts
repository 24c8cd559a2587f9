import { timesBlockScales } from "../engine/computed.ts";
import { RestitchError } from "../errors.ts";
import { readConfig, textConfigOf } from "../models/model-files.ts";
import { option } from "../option-names.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import { findScales } from "../state/scales.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { isJsonObject, type JsonObject } from "../storage/json.ts";
import { formatShape, isShape, type Shape, sameShape } from "../tensor/box.ts";
import { reshape, select, stack } from "../tensor/compose.ts";
import { type FloatDType, isFloat, isNarrowFloat } from "../tensor/dtype.ts";
import { cast, type Tensor } from "../tensor/tensor.ts";
import { withEditedConfig, withoutKey } from "./config-text.ts";
import { findMxfp4 } from "./mxfp4.ts";

const METHODS = ["fp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "modelopt"];
const ACTIVATION_SCALE = /(^|\.)(\w*activation_scale|input_scale(_ub)?|output_scale|[qkv]_scale|kv_scale)$/;
/** Signs of a scheme that one multiplication does not undo. */
const OTHER_SCHEME = /\.(qweight|pre_quant_scale|weight_(scale(_inv|_2)?|global_scale|zero_point|packed|g_idx))$/;

/**
 * Replaces float8 and MXFP4 weights and their scales by their products, as `dtype` or else the config's. `source` is the
 * checkpoint before selection.
 */
export async function dequantize(
  snapshot: Snapshot,
  source: readonly Entry[],
  dtype: FloatDType | undefined,
  report: Report,
): Promise<Snapshot> {
  const file = snapshot.origin;
  const config = (await readConfig(snapshot.sideFiles)) ?? {};
  const text = textConfigOf(config);
  const quantization = quantizationOf(config);
  const method = String(quantization.quant_method ?? "fp8");
  if (!METHODS.includes(method)) {
    const reason = `it is quantized by ${method}, and only float8 and MXFP4 can be dequantized`;
    throw new RestitchError("unsupported", reason, { file });
  }
  const declared = [config, text].flatMap((it) => [String(it.dtype), String(it.torch_dtype)]).find(isFloat);
  const wide = dtype ?? declared ?? "bfloat16";
  const mxfp4 = findMxfp4(source, file);
  const scales = findScales(source);
  for (const [name, { exponents }] of mxfp4) scales.set(name, exponents);
  const applied = new Set(Array.from(scales.values(), ({ name }) => name));
  const stranger = source.find(
    ({ name }) =>
      (OTHER_SCHEME.test(name) || (method === "mxfp4" && /_(blocks|scales)$/.test(name))) &&
      !applied.has(name) &&
      !mxfp4.has(name),
  );
  if (stranger) {
    const reason =
      "it belongs to a kind of quantization other than float8 or MXFP4 with one scale to a block, or lacks its other half";
    throw new RestitchError("unsupported", reason, { file, tensor: stranger.name });
  }
  if (scales.size === 0) report.warn(`${option("dequantize")} found no float8 or MXFP4 weights with scales`);

  const selected = new Set(snapshot.entries.map(({ name }) => name));
  const unapplied = new Set([...scales].filter(([weight]) => !selected.has(weight)).map(([, { name }]) => name));
  const isUnused = ({ name }: Entry): boolean => scales.size > 0 && ACTIVATION_SCALE.test(name);
  const entries = report
    .keep(snapshot.entries, (entry) =>
      unapplied.has(entry.name) ? "its weight is left out" : isUnused(entry) && "a scale for float8 activations",
    )
    .filter(({ name }) => !applied.has(name))
    .map((entry) => {
      const decoded = mxfp4.get(entry.name)?.decode();
      if (decoded) return { ...decoded, value: cast(decoded.value, wide) };
      if (!isTensorEntry(entry) || !isNarrowFloat(entry.value.dtype) || entry.role?.kind === "optimizer") return entry;
      const scale = scales.get(entry.name);
      if (scale) return { ...entry, value: cast(applyScale(entry, scale, blockSizeOf(quantization), file), wide) };
      const details = { file, tensor: entry.name, hint: `If it never had one, ${option("dtype")} alone widens it` };
      throw new RestitchError("invalid", `it is ${entry.value.dtype}, and no scale for it was found`, details);
    });
  return withEditedConfig({ ...snapshot, entries }, (json) => withoutKey(json, "quantization_config"));
}

export function quantizationOf(config: JsonObject = {}): JsonObject {
  return { ...objectAt(textConfigOf(config), "quantization_config"), ...objectAt(config, "quantization_config") };
}

function objectAt(parent: unknown, key: string): JsonObject {
  const value = isJsonObject(parent) ? parent[key] : undefined;
  return isJsonObject(value) ? value : {};
}

function blockSizeOf(quantization: JsonObject): Shape | undefined {
  const groups = Object.values(objectAt(quantization, "config_groups"));
  const sizes = [quantization.weight_block_size, ...groups.map((group) => objectAt(group, "weights").block_structure)]
    .filter(isShape)
    .filter((size) => size.length === 2 && !size.includes(0));
  return sizes.every((size) => sameShape(size, sizes[0])) ? sizes[0] : undefined;
}

function applyScale(weight: TensorEntry, scale: TensorEntry, block: Shape | undefined, file: string): Tensor {
  const where = { file, tensor: weight.name };
  const [values, factors] = [weight.value, scale.value];
  if (!values.dtype.startsWith("float8") || values.shape.length < 2 || values.count === 0) {
    throw new RestitchError("unsupported", `${values.dtype} ${formatShape(values.shape)} cannot be dequantized`, where);
  }
  if (!isFloat(factors.dtype) && factors.dtype !== "float8_e8m0fnu") {
    throw new RestitchError("unsupported", `its scales are ${factors.dtype}, which is not a floating type`, where);
  }

  const apply = (matrix: Tensor, grid: Tensor): Tensor => {
    const [rows, columns] = matrix.shape;
    if (matrix.shape.length > 2) {
      // Fused experts: each has scales of its own, unless there is one for all.
      if (grid.count === 1 || grid.shape[0] === rows) {
        const own = (index: number): Tensor => (grid.count === 1 ? grid : select(grid, 0, index));
        return stack(Array.from({ length: rows }, (_, index) => apply(select(matrix, 0, index), own(index))));
      }
    } else if (block && sameShape(grid.shape, [Math.ceil(rows / block[0]), Math.ceil(columns / block[1])])) {
      return timesBlockScales(weight.name, matrix, grid, block);
    } else if (grid.count === 1 && !(block && grid.shape.length === 2)) {
      return timesBlockScales(weight.name, matrix, reshape(grid, [1, 1]), matrix.shape);
    } else if (grid.count === rows && grid.shape[0] === rows) {
      return timesBlockScales(weight.name, matrix, reshape(grid, [rows, 1]), [1, columns]);
    }
    const shapes = `it is ${formatShape(values.shape)}, its scales are ${formatShape(factors.shape)}`;
    if (block) {
      const reason = `${shapes}, and the config's blocks of ${formatShape(block)} do not give that`;
      throw new RestitchError("invalid", reason, where);
    }
    const hint = `Pass ${option("config")} with a config.json that has quantization_config.weight_block_size`;
    throw new RestitchError("invalid", `${shapes}, and nothing says how large a block is`, { ...where, hint });
  };
  return apply(values, factors);
}
