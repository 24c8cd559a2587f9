import { copiedFile, type Slot, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { isTokenizerFile, readConfig } from "../../models/model-files.ts";
import { modelWeights, type Weights } from "../../models/weights.ts";
import { safetensorsFile } from "../safetensors/write.ts";
import type { Writer } from "../writer.ts";
import { ADAPTER_CONFIG_FILE, type AdapterConfig, readAdapterConfig, scaleOf, withGivenConfig } from "./config.ts";
import { type AdaptedModel, EMBEDDING_OR_HEAD, moduleOf, SAVED_PREFIX, sortWeights } from "./names.ts";

export const writePeft: Writer = async (source, { options, report }) => {
  const snapshot = await withGivenConfig(source, options.config);
  const model = sortWeights(modelWeights(snapshot, report), snapshot.origin);
  const { factors, trained, rest } = model;
  if (factors.size === 0) throw new RestitchError("invalid", "it holds no LoRA weights", { file: snapshot.origin });
  const config = await readAdapterConfig(snapshot);

  const saved: Weights = new Map(trained);
  for (const [module, pair] of factors) {
    scaleOf(config, module, pair);
    saved.set(`${module}.${pair.isEmbedding ? "lora_embedding_A" : "lora_A.weight"}`, pair.a);
    saved.set(`${module}.${pair.isEmbedding ? "lora_embedding_B" : "lora_B.weight"}`, pair.b);
  }
  // An adapter saved by peft may hold the embedding and the head, and never the weights of its other targets.
  const hasBase = [...factors].some(
    ([module, { isEmbedding }]) => !isEmbedding && rest.has(`${module}.weight`) && !/lm_head$/.test(module),
  );
  const vocabulary = (await readConfig(snapshot.sideFiles))?.vocab_size;
  for (const [name, entry] of rest) {
    const isAdapted = factors.has(moduleOf(name));
    const isTrainedBias =
      name.endsWith(".bias") && (config.json.bias === "all" || (config.json.bias === "lora_only" && isAdapted));
    // The rows of added tokens are in no base model. peft keeps them in the same two cases.
    const isResized = vocabulary !== undefined && entry.value.shape[0] !== vocabulary && !name.includes("position");
    const mayHaveNewRows = EMBEDDING_OR_HEAD.test(name) && (isAdapted || isResized);
    if (trained.has(name) || (hasBase && !isTrainedBias && !mayHaveNewRows))
      report.omit(entry, "a weight of the base model");
    else saved.set(isAdapted ? name.replace(/[^.]+$/, "base_layer.$&") : name, entry);
  }

  const files = [textFile(ADAPTER_CONFIG_FILE, completed(config, model))];
  for (const [name, bytes] of snapshot.sideFiles) {
    if (isTokenizerFile(name)) files.push(copiedFile(name, bytes));
    else if (name !== ADAPTER_CONFIG_FILE) report.omitFile(name, "not part of the adapter");
  }
  const slots = Array.from(saved, ([name, { value }]): Slot => ({ name: SAVED_PREFIX + name, tensor: value }));
  return { kind: "folder", files: [...files, { name: "adapter_model.safetensors", segments: safetensorsFile(slots) }] };
};

/** The config's text, with whatever it leaves out and the tensors show. */
function completed({ json, text }: AdapterConfig, { factors, trained }: AdaptedModel): string {
  const ranks = Array.from(factors, ([module, { a }]) => [module, a.value.shape[0]] as const);
  const shown = {
    peft_type: "LORA",
    r: ranks[0][1],
    rank_pattern: Object.fromEntries(ranks.filter(([, rank]) => rank !== ranks[0][1])),
    target_modules: [...factors.keys()],
    modules_to_save: trained.size > 0 ? [...new Set(Array.from(trained.keys(), moduleOf))] : null,
  };
  const missing = Object.entries(shown).filter(([key, value]) => json[key] == null && value !== null);
  if (missing.length === 0) return text;
  const filled = { ...json, ...Object.fromEntries(missing) };
  if (json.r == null) filled.rank_pattern = shown.rank_pattern;
  return `${JSON.stringify(filled, null, 2)}\n`;
}
