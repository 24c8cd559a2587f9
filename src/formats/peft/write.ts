import { copiedFile, type Slot, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { ADAPTER_CONFIG_FILE, isTokenizerFile, readConfig, withModelCode } from "../../models/model-files.ts";
import { modelWeights, type Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import { isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { safetensorsFile } from "../safetensors/write.ts";
import type { Writer } from "../writer.ts";
import { possibleTargets } from "./adapter.ts";
import { type AdapterConfig, parametersTargeted, readAdapterConfig, scaleOf } from "./config.ts";
import { type AdaptedModel, EMBEDDING_OR_HEAD, moduleOf, SAVED_PREFIX, sortWeights, wrappedModule } from "./names.ts";

export const writePeft: Writer = async (snapshot, { report }) => {
  const model = sortWeights(modelWeights(snapshot, report), snapshot.origin);
  const { factors, trained, rest } = model;
  if (factors.size === 0) throw new RestitchError("invalid", "it holds no LoRA weights", { file: snapshot.origin });
  const config = await readAdapterConfig(snapshot);

  const saved: Weights = new Map(trained);
  for (const [module, pair] of factors) {
    // The rank of a parameter's factors depends on how many experts it has, which only the base shows.
    if (parametersTargeted(config, wrappedModule(module)).length === 0) scaleOf(config, module, pair);
    if (pair.magnitude) saved.set(`${module}.lora_magnitude_vector`, pair.magnitude);
    saved.set(`${module}.${pair.isEmbedding ? "lora_embedding_A" : "lora_A.weight"}`, pair.a);
    saved.set(`${module}.${pair.isEmbedding ? "lora_embedding_B" : "lora_B.weight"}`, pair.b);
  }
  // An adapter saved by peft may hold the embedding and the head, and never the weights of its other targets.
  const hasBase = [...factors].some(
    ([module, { isEmbedding }]) =>
      !isEmbedding && possibleTargets(config, module).some((name) => rest.has(name)) && !/lm_head$/.test(module),
  );
  const vocabulary = (await readConfig(snapshot.sideFiles))?.vocab_size;
  for (const [name, entry] of rest) {
    const isAdapted = factors.has(moduleOf(name));
    const isTrainedBias =
      name.endsWith(".bias") && (config.json.bias === "all" || (config.json.bias === "lora_only" && isAdapted));
    // The rows of added tokens are in no base model. peft keeps them in the same two cases.
    const isResized = vocabulary !== undefined && entry.value.shape[0] !== vocabulary && !name.includes("position");
    const mayHaveNewRows = EMBEDDING_OR_HEAD.test(name) && (isAdapted || isResized);
    const hasState = entry.role?.kind === "weight" && entry.role.hasOptimizerState;
    if (trained.has(name) || (hasBase && !hasState && !isTrainedBias && !mayHaveNewRows))
      report.omit(entry, "a weight of the base model");
    else saved.set(isAdapted ? name.replace(/[^.]+$/, "base_layer.$&") : name, entry);
  }
  assertHoldsAllTrained(snapshot, saved);

  const tokenizer = await withModelCode(
    new Map([...snapshot.sideFiles].filter(([name]) => isTokenizerFile(name))),
    report,
  );
  for (const name of snapshot.sideFiles.keys())
    if (!tokenizer.has(name) && name !== ADAPTER_CONFIG_FILE) report.omitFile(name, "not part of the adapter");
  const files = [
    textFile(ADAPTER_CONFIG_FILE, completed(config, model)),
    ...Array.from(tokenizer, ([name, bytes]) => copiedFile(name, bytes)),
  ];
  const slots = Array.from(saved, ([name, { value }]): Slot => ({ name: SAVED_PREFIX + name, tensor: value }));
  return { kind: "folder", files: [...files, { name: "adapter_model.safetensors", segments: safetensorsFile(slots) }] };
};

/** A plain torch optimizer numbers its state, so only its size shows whether more than the adapter was trained. */
function assertHoldsAllTrained({ entries, origin }: Snapshot, saved: Weights): void {
  const counts = new Map<string, number>();
  for (const { role, value } of entries.filter(isTensorEntry)) {
    if (role?.kind !== "optimizer" || role.parameter === undefined || !/^\d+$/.test(role.parameter)) continue;
    counts.set(role.parameter, Math.max(counts.get(role.parameter) ?? 0, value.count));
  }
  const trained = [...counts.values()].reduce((sum, count) => sum + count, 0);
  const held = [...saved.values()].reduce((sum, { value }) => sum + value.count, 0);
  if (trained <= held) return;
  throw new RestitchError("invalid", `the optimizer trained ${trained} elements, and the adapter holds only ${held}`, {
    file: origin,
    hint: `Its state does not name the other weights. ${option("mergeLora")} keeps them all, and ${option("weightsOnly")} drops them`,
  });
}

/** The config's text, with whatever it leaves out and the tensors show. */
function completed({ json, text }: AdapterConfig, { factors, trained }: AdaptedModel): string {
  const ranks = Array.from(factors, ([module, { a }]) => [module, a.value.shape[0]] as const);
  const shown = {
    peft_type: "LORA",
    r: ranks[0][1],
    rank_pattern: Object.fromEntries(ranks.filter(([, rank]) => rank !== ranks[0][1])),
    target_modules: [...factors.keys()],
    use_dora: [...factors.values()].some(({ magnitude }) => magnitude) || null,
    modules_to_save: trained.size > 0 ? [...new Set(Array.from(trained.keys(), moduleOf))] : null,
  };
  // Factors on parameters show neither their rank nor that they are not on modules.
  const isShown = (key: string): boolean => !json.target_parameters || !/^(r|rank_pattern|target_modules)$/.test(key);
  const missing = Object.entries(shown).filter(([key, value]) => json[key] == null && value !== null && isShown(key));
  if (missing.length === 0) return text;
  const filled = { ...json, ...Object.fromEntries(missing) };
  if (json.r == null && isShown("r")) filled.rank_pattern = shown.rank_pattern;
  return `${JSON.stringify(filled, null, 2)}\n`;
}
