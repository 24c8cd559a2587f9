import { copiedFile, type OutputFile, type Slot, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { CONFIG_FILE, keepModelFiles, type ModelFiles, readConfig, withConfigDtype } from "../../models/model-files.ts";
import { isQuantized } from "../../models/quantized.ts";
import { dropTies } from "../../models/ties.ts";
import { modelWeights, type Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import { readText } from "../../storage/place.ts";
import { isFloat } from "../../tensor/dtype.ts";
import { safetensorsFile } from "../safetensors/write.ts";
import type { Writer } from "../writer.ts";
import { NAMED_WEIGHTS } from "./reader.ts";

/** Smaller than transformers' own default, because several files are written and downloaded faster than one. */
const DEFAULT_MAX_SHARD_SIZE = 5e9;

export const writeHuggingFace: Writer = async (snapshot, { options, report, reading }) => {
  const { maxShardSize = DEFAULT_MAX_SHARD_SIZE } = options;
  if (!(maxShardSize > 0)) throw new RestitchError("invalid", `the shard size must be above 0, not ${maxShardSize}`);
  const modelFiles = await keepModelFiles(snapshot.sideFiles, report);
  const config = await readConfig(modelFiles);
  const isAdapter = !config && modelFiles.has("adapter_config.json");
  if (!config && !isAdapter)
    report.warn(`the source has no ${CONFIG_FILE}, which transformers needs: pass ${option("config")}`);
  const weights = await dropTies(modelWeights(snapshot, report), config, report, reading);
  const slots = Array.from(weights, ([name, { value }]) => ({ name, tensor: value }));
  const isDiffusers = config?._class_name !== undefined && config.architectures === undefined;
  const files = isAdapter
    ? weightFiles("adapter_model", slots, Number.POSITIVE_INFINITY)
    : weightFiles(isDiffusers ? "diffusion_pytorch_model" : "model", slots, maxShardSize);
  const beside = await copies(modelFiles, mainDtype(weights), files[files.length - 1].name);
  return { kind: "folder", files: [...beside, ...files] };
};

/** That of most elements. Beside quantized weights, most may be scales, so a mixture says nothing. */
function mainDtype(weights: Weights): string | undefined {
  const counts = new Map<string, number>();
  for (const { value } of weights.values())
    if (isFloat(value.dtype)) counts.set(value.dtype, (counts.get(value.dtype) ?? 0) + value.count);
  return counts.size > 1 && isQuantized(weights) ? undefined : [...counts].sort((a, b) => b[1] - a[1])[0]?.[0];
}

/** transformers casts weights to the config's dtype as it loads them, so that must be the one they are stored in. */
async function copies(modelFiles: ModelFiles, dtype: string | undefined, entryPoint: string): Promise<OutputFile[]> {
  const files = new Map(Array.from(modelFiles, ([name, bytes]) => [name, copiedFile(name, bytes)]));
  const config = modelFiles.get(CONFIG_FILE);
  if (config) {
    const text = (await readText(config)).replace(NAMED_WEIGHTS, entryPoint);
    files.set(CONFIG_FILE, textFile(CONFIG_FILE, dtype ? withConfigDtype(text, dtype) : text));
  }
  return [...files.values()];
}

function weightFiles(stem: string, slots: readonly Slot[], maxShardSize: number): OutputFile[] {
  const shards: Slot[][] = [];
  let room = -1;
  for (const slot of slots) {
    if (slot.tensor.byteLength > room) {
      shards.push([]);
      room = maxShardSize;
    }
    shards[shards.length - 1].push(slot);
    room -= slot.tensor.byteLength;
  }
  if (shards.length === 1) return [{ name: `${stem}.safetensors`, segments: safetensorsFile(slots) }];

  const padded = (number: number): string => String(number).padStart(5, "0");
  const names = shards.map((_, index) => `${stem}-${padded(index + 1)}-of-${padded(shards.length)}.safetensors`);
  const total = (measure: "count" | "byteLength"): number =>
    slots.reduce((sum, { tensor }) => sum + tensor[measure], 0);
  const index = {
    metadata: { total_parameters: total("count"), total_size: total("byteLength") },
    weight_map: Object.fromEntries(shards.flatMap((shard, number) => shard.map(({ name }) => [name, names[number]]))),
  };
  return [
    ...shards.map((shard, number) => ({ name: names[number], segments: safetensorsFile(shard) })),
    textFile(`${stem}.safetensors.index.json`, `${JSON.stringify(index, null, 2)}\n`),
  ];
}
