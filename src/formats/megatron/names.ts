// Megatron's names for parameters: their two spellings, and the order in which a model registers them.
import { RestitchError } from "../../errors.ts";

/** Which layer implementation a job uses: Transformer Engine fuses each norm into the linear layer after it. */
export type Spec = "te" | "local";

export const EMBEDDING = "embedding.word_embeddings.weight";
export const OUTPUT_LAYER = "output_layer.weight";

const LAYER = /^decoder\.layers\.(\d+)\./;
const EXPERT = /(?<=\.experts\.local_experts\.)\d+(?=\.)/;
const GROUPED_EXPERT = /(?<=\.experts\.)(linear_fc[12]\.(?:weight|bias))(\d+)$/;

/** Each norm of a layer, and the linear layer that Transformer Engine fuses it into. */
const NORMS = [
  ["input_layernorm.", "self_attention.linear_qkv."],
  ["pre_mlp_layernorm.", "mlp.linear_fc1."],
] as const;

export function layerOf(name: string): number | undefined {
  const digits = LAYER.exec(name)?.[1];
  return digits === undefined ? undefined : Number(digits);
}

export function expertOf(name: string): number | undefined {
  const digits = EXPERT.exec(name)?.[0];
  return digits === undefined ? undefined : Number(digits);
}

/** One more than the highest layer or expert number among `names`. */
export function countOf(names: Iterable<string>, numberOf: (name: string) => number | undefined): number {
  let count = 0;
  for (const name of names) count = Math.max(count, (numberOf(name) ?? -1) + 1);
  return count;
}

/** Moves between a rank's own numbers and the whole model's. */
export function renumber(name: string, layerShift: number, expertShift: number): string {
  return name
    .replace(LAYER, (_, layer) => `decoder.layers.${Number(layer) + layerShift}.`)
    .replace(EXPERT, (expert) => String(Number(expert) + expertShift));
}

/** `experts.linear_fc1.weight3`, as grouped GEMM has it, becomes `experts.local_experts.3.linear_fc1.weight`. */
export function ungroupExpert(name: string): string {
  return name.replace(GROUPED_EXPERT, "local_experts.$2.$1");
}

export function groupExpert(name: string): string {
  return name.replace(/(?<=\.experts\.)local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$/, "$2$1");
}

export function isVocabulary(name: string): boolean {
  return name === EMBEDDING || name === OUTPUT_LAYER;
}

/** The modules that save an `_extra_state`: the linear layers, and under Transformer Engine its norms and attention. */
export function modulesWithExtraState(names: Iterable<string>, spec: Spec): string[] {
  const pattern =
    spec === "te"
      ? /^(.*(?:\.linear_\w+|_layernorm)|output_layer)\.weight$/
      : /^(.*\.linear_\w+|output_layer)\.weight$/;
  const modules = [...names].flatMap((name) => pattern.exec(name)?.[1] ?? []);
  const attention = modules.filter((module) => spec === "te" && module.endsWith(".linear_proj"));
  return [...modules, ...attention.map((module) => module.replace(/linear_proj$/, "core_attention"))];
}

export function isExtraState(name: string): boolean {
  return /_extra_state\d*$/.test(name);
}

/** Whether an optimizer updates it, as far as its name tells. */
export function isTrained(name: string): boolean {
  return !/\.(expert_bias|local_tokens_per_expert|inv_freq)$/.test(name);
}

/** Spells a norm's name for `spec`. `has` tells whether the model has a parameter: an MoE layer fuses no second norm. */
export function respell(name: string, spec: Spec, has: (name: string) => boolean): string {
  const layer = LAYER.exec(name)?.[0];
  if (layer === undefined) return name;
  for (const [norm, linear] of NORMS) {
    const spellings = [layer + norm, `${layer}${linear}layer_norm_`];
    const found = spellings.find((spelling) => name === `${spelling}weight` || name === `${spelling}bias`);
    if (found) return spellings[spec === "te" && has(`${layer}${linear}weight`) ? 1 : 0] + name.slice(found.length);
  }
  return name;
}

const MODULE_ORDER = [
  "embedding.word_embeddings",
  "embedding.position_embeddings",
  "input_layernorm",
  "self_attention.core_attention",
  "self_attention.linear_proj",
  "self_attention.linear_qkv",
  "self_attention.q_layernorm",
  "self_attention.k_layernorm",
  "pre_mlp_layernorm",
  "mlp.linear_fc1",
  "mlp.linear_fc2",
  "mlp.router",
  "mlp.experts",
  "mlp.shared_experts",
  "mlp.shared_experts.linear_fc1",
  "mlp.shared_experts.linear_fc2",
  "decoder.final_layernorm",
  "output_layer",
];
const LEAF_ORDER = ["layer_norm_weight", "layer_norm_bias", "gate_weight", "softmax_offset", "weight", "bias"];

/** Numbers by which names sort into registration order, or `undefined` for a parameter that is not known. */
function sortKey(name: string, groupedExperts: boolean): number[] | undefined {
  const [layer, expert] = [layerOf(name), expertOf(name)];
  const dot = name.lastIndexOf(".");
  const owner = name.slice(0, dot).replace(LAYER, "");
  const module = MODULE_ORDER.indexOf(owner.replace(/\.local_experts\.\d+\.linear_fc[12]$/, ""));
  const leaf = isTrained(name) ? LEAF_ORDER.indexOf(name.slice(dot + 1)) : LEAF_ORDER.length;
  if (module < 0 || leaf < 0) return undefined;
  const inExperts = expert === undefined ? [0, 0] : [expert, Number(owner.at(-1))];
  const depth = layer ?? (name.startsWith("embedding.") ? -1 : Number.MAX_SAFE_INTEGER);
  return [depth, module, ...(groupedExperts ? inExperts.reverse() : inExperts), leaf];
}

/** Names in the order a GPT model registers them. Those it does not know come last, as they were. */
export function inRegistrationOrder(names: Iterable<string>, groupedExperts = false): string[] {
  const unknown = [Number.MAX_SAFE_INTEGER, MODULE_ORDER.length];
  return Array.from(names, (name) => ({ name, key: sortKey(name, groupedExperts) ?? unknown }))
    .sort((a, b) => a.key.reduce((order, at, index) => order || at - (b.key[index] ?? 0), 0))
    .map(({ name }) => name);
}

/** Optimizer state that has no names can be placed only if the order of every parameter is known. */
export function assertOrderKnown(names: Iterable<string>): void {
  for (const name of names) {
    if (sortKey(name, false)) continue;
    throw new RestitchError("unsupported", "its place among the model's parameters is not known", {
      tensor: name,
      hint: "Pass --weights-only to go without optimizer state",
    });
  }
}
