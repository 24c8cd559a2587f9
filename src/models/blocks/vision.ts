// The vision tower of Qwen3-VL and Qwen3.5, as Megatron-Bridge builds it. Its layers have the usual blocks.
import { dict, type PyValue } from "../../encodings/pickle/values.ts";
import type { JsonObject } from "../../storage/json.ts";
import type { Architecture, Tower } from "../architecture.ts";
import type { Fields } from "../fields.ts";
import { type OuterModule, type Shapes, type Stack, weightShapes } from "./block.ts";
import { columnParallel, type Module, norm, REPLICATED, rowParallel } from "./module.ts";

/** A vision-language model holds a GPT model under the one name, and its tower under the other. */
export const [LANGUAGE_MODEL, VISION_MODEL] = ["language_model.", "vision_model."];

/** What comes before the GPT model's names. */
export const languagePrefix = ({ tower }: Architecture): string => (tower ? LANGUAGE_MODEL : "");

const MERGER_MODULES: readonly Module[] = [
  { ...norm("patch_norm"), extraState: "always" },
  columnParallel("linear_fc1"),
  rowParallel("linear_fc2"),
];

function outer(module: Module, shapes: (tower: Tower, model: Architecture) => Shapes): OuterModule {
  return {
    ...module,
    name: VISION_MODEL + module.name,
    stage: "first",
    shapes: (model) => (model.tower ? under(`${VISION_MODEL}${module.name}.`, shapes(model.tower, model)) : {}),
  };
}

function under(prefix: string, shapes: Shapes): Shapes {
  return Object.fromEntries(Object.entries(shapes).map(([name, shape]) => [prefix + name, shape]));
}

function repeated(list: string, count: number, shapes: Shapes): Shapes {
  return Object.assign({}, ...Array.from({ length: count }, (_, index) => under(`${list}.${index}.`, shapes)));
}

function biased(modules: Shapes): Shapes {
  return Object.assign({}, ...Object.entries(modules).map(([name, shape]) => weightShapes(name, shape, true)));
}

/** A merger makes one token of a square of patches. The last one normalises each patch, and the others the square. */
function mergerModules({ hiddenSize, merge }: Tower, model: Architecture, isLast: boolean): Shapes {
  const square = hiddenSize * merge ** 2;
  return {
    patch_norm: [isLast ? hiddenSize : square],
    linear_fc1: [square, square],
    linear_fc2: [model.hiddenSize, square],
  };
}

function layerModules({ hiddenSize, ffnSize }: Tower): Shapes {
  return {
    input_layernorm: [hiddenSize],
    "self_attention.linear_qkv": [3 * hiddenSize, hiddenSize],
    "self_attention.linear_proj": [hiddenSize, hiddenSize],
    pre_mlp_layernorm: [hiddenSize],
    "mlp.linear_fc1": [ffnSize, hiddenSize],
    "mlp.linear_fc2": [hiddenSize, ffnSize],
  };
}

export const visionStack: Stack = {
  name: `${VISION_MODEL}decoder`,
  stage: "first",
  isStacked: () => true,
  shapes: ({ tower }) =>
    tower ? repeated(`${visionStack.name}.layers`, tower.depth, biased(layerModules(tower))) : {},
};

/** Each takes the output of one of the tower's layers, and adds it to that of one of the language model's. */
export const deepStack: Stack = {
  name: `${visionStack.name}.deepstack_merger_list`,
  stage: "first",
  isStacked: () => true,
  modules: MERGER_MODULES,
  shapes: (model) =>
    model.tower
      ? repeated(deepStack.name, model.tower.deepLayers.length, biased(mergerModules(model.tower, model, false)))
      : {},
};

export const VISION_PARTS: readonly (OuterModule | Stack)[] = [
  outer({ name: "patch_embed.proj", parameters: { weight: REPLICATED, bias: REPLICATED } }, (tower) => ({
    weight: [tower.hiddenSize, tower.channels, tower.frames, tower.patchSize, tower.patchSize],
    bias: [tower.hiddenSize],
  })),
  outer({ name: "pos_embed", parameters: { weight: REPLICATED } }, (tower) => ({
    weight: [tower.positions, tower.hiddenSize],
  })),
  visionStack,
  deepStack,
  ...MERGER_MODULES.map((module) =>
    outer({ ...module, name: `merger.${module.name}` }, (tower, model) => {
      const weight = mergerModules(tower, model, true)[module.name];
      return { weight, bias: [weight[0]] };
    }),
  ),
];

/** The arg of Bridge's that keeps this parameter from being trained. */
export function freezingArg(name: string): string | undefined {
  if (name.startsWith(LANGUAGE_MODEL)) return "freeze_language_model";
  if (!name.startsWith(VISION_MODEL)) return undefined;
  return name.includes("merger") ? "freeze_vision_projection" : "freeze_vision_model";
}

/** Each size, with its name and default in `vision_config`. */
const SIZES = {
  depth: ["depth", 27],
  hiddenSize: ["hidden_size", 1152],
  heads: ["num_heads", 16],
  ffnSize: ["intermediate_size", 4304],
  channels: ["in_channels", 3],
  frames: ["temporal_patch_size", 2],
  patchSize: ["patch_size", 16],
  merge: ["spatial_merge_size", 2],
  positions: ["num_position_embeddings", 2304],
} as const;
const TOKENS = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"];

/** A Hugging Face config and Bridge's settings say it alike. `defaults` are for `vision_config`. */
export function readTower(settings: Fields, hiddenSize: number, defaults?: JsonObject): Tower {
  const vision = settings.inner("vision_config", defaults);
  vision.expect({ hidden_act: "gelu_pytorch_tanh", out_hidden_size: hiddenSize });
  vision.inner("rope_parameters").expect({ rope_theta: 10000, rope_type: "axial" });
  const sizes = Object.entries(SIZES).map(([size, [key, usual]]) => [size, vision.size(key, usual)]);
  return {
    ...Object.fromEntries(sizes),
    deepLayers: vision.list("deepstack_visual_indexes") ?? [],
    tokens: Object.fromEntries(TOKENS.map((key) => [key, settings.number(key)])),
  };
}

export function visionConfig(tower: Tower, hiddenSize: number): Record<string, number | number[]> {
  const sizes = Object.entries(SIZES).map(([size, [key]]) => [key, tower[size as keyof typeof SIZES]]);
  return { ...Object.fromEntries(sizes), out_hidden_size: hiddenSize, deepstack_visual_indexes: [...tower.deepLayers] };
}

export const towerArgs = ({ tower, hiddenSize }: Architecture): Record<string, PyValue> | undefined =>
  tower && { ...tower.tokens, vision_config: dict(visionConfig(tower, hiddenSize)) };
