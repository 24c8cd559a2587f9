// Rotary embeddings in Megatron's `args`. Latent attention has args of its own for them.
import { float, type PyValue } from "../../encodings/pickle/values.ts";
import { type Architecture, type Rope, YARN_DEFAULTS, type Yarn } from "../architecture.ts";
import { asFlags, settingsOf } from "../blocks/block.ts";
import { latentAttention } from "../blocks/latent-attention.ts";
import type { Fields } from "../fields.ts";

const INTERPOLATION = "rotary_seq_len_interpolation_factor";
const isLatent = (model: Architecture): boolean => settingsOf(model, latentAttention) !== undefined;

export function readPositions(args: Fields): Pick<Architecture, "rope" | "noPositions"> {
  const types = { learned_absolute: "learned", rope: "rope", yarn: "yarn", mrope: "mrope", none: "none" } as const;
  const type = args.choice("position_embedding_type", types, "learned_absolute");
  if (type !== "mrope") args.expect({ mrope_section: null });
  else if (!args.has("mrope_section")) args.reject("position_embedding_type", "without mrope_section");
  if (args.flag("multi_latent_attention")) {
    if (type === "learned" && !args.flag("use_rotary_position_embeddings")) args.reject("position_embedding_type");
    return { rope: readLatentRope(args) };
  }
  args.expect({ rope_type: "rope" });
  if (type === "none") return { noPositions: true };
  if (type === "learned" && !args.flag("use_rotary_position_embeddings")) return {};
  const base = args.number("rotary_base", 10000);
  if (type === "yarn") {
    args.expect({ rotary_percent: 1, [INTERPOLATION]: 1, use_rope_scaling: false });
    return { rope: { base, scaling: readYarn(args, "yarn_") } };
  }
  const fraction = args.number("rotary_percent", 1);
  const sections = args.list("mrope_section") as number[] | undefined;
  const rope = { base, fraction: fraction === 1 ? undefined : fraction, sections };
  if (args.flag("use_rope_scaling")) {
    args.expect({ [INTERPOLATION]: 1 });
    return { rope: { ...rope, scaling: { type: "llama3", factor: args.number("rope_scaling_factor", 8) } } };
  }
  if (!args.has(INTERPOLATION)) return { rope };
  return { rope: { ...rope, scaling: { type: "linear", factor: args.number(INTERPOLATION) } } };
}

function readLatentRope(args: Fields): Rope {
  const base = args.number("rotary_base", 10000);
  args.expect({ rotary_percent: 1 });
  if (args.choice("rope_type", { yarn: true, rope: false }, "yarn")) return { base, scaling: readYarn(args, "") };
  // It would scale the attention scores even so.
  if (args.number("rotary_scaling_factor", 1) > 1) args.expect({ mscale_all_dim: 0 });
  return { base };
}

function readYarn(args: Fields, prefix: string): Yarn | undefined {
  const factor = args.number("rotary_scaling_factor", 1);
  if (factor === 1) return undefined;
  return {
    type: "yarn",
    factor,
    originalPositions: args.size(`${prefix}original_max_position_embeddings`, YARN_DEFAULTS.originalPositions),
    betaFast: args.number(`${prefix}beta_fast`, YARN_DEFAULTS.betaFast),
    betaSlow: args.number(`${prefix}beta_slow`, YARN_DEFAULTS.betaSlow),
    truncate: args.flag(`${prefix}correction_range_round_to_int`, true),
    mscale: args.number("mscale", 1),
    mscaleAllDim: args.number("mscale_all_dim", 0),
  };
}

const yarnOf = ({ rope }: Architecture): Yarn | undefined =>
  rope?.scaling?.type === "yarn" ? rope.scaling : undefined;

function scaleArgs({ factor, mscale, mscaleAllDim }: Yarn): Record<string, number> {
  return { rotary_scaling_factor: factor, mscale, mscale_all_dim: mscaleAllDim };
}

function rampArgs(yarn: typeof YARN_DEFAULTS, prefix: string): Record<string, number> {
  return {
    [`${prefix}original_max_position_embeddings`]: yarn.originalPositions,
    [`${prefix}beta_fast`]: yarn.betaFast,
    [`${prefix}beta_slow`]: yarn.betaSlow,
  };
}

export function writePositions(model: Architecture): Record<string, PyValue> {
  const { rope, noPositions } = model;
  const [yarn, latent] = [yarnOf(model), isLatent(model)];
  const prefix = latent ? "" : "yarn_";
  return {
    position_embedding_type: noPositions ? "none" : !rope ? "learned_absolute" : yarn && !latent ? "yarn" : "rope",
    add_position_embedding: true,
    rotary_base: rope?.base ?? 10000,
    rotary_percent: float(rope?.fraction ?? 1),
    rotary_interleaved: false,
    use_rope_scaling: rope?.scaling?.type === "llama3",
    rope_scaling_factor: float(rope?.scaling?.type === "llama3" ? rope.scaling.factor : 8),
    [INTERPOLATION]: rope?.scaling?.type === "linear" ? rope.scaling.factor : null,
    ...(rope?.sections && { position_embedding_type: "mrope", mrope_section: [...rope.sections] }),
    ...(latent && { rope_type: yarn ? "yarn" : "rope" }),
    ...(yarn && { ...scaleArgs(yarn), ...rampArgs(yarn, prefix) }),
    ...(yarn && !latent && { yarn_correction_range_round_to_int: yarn.truncate }),
  };
}

/** Those that `--use-checkpoint-args` does not restore. */
export function ropeFlags(model: Architecture): (string | false)[] {
  const [scaling, yarn] = [model.rope?.scaling, yarnOf(model)];
  if (isLatent(model)) return yarn ? ["--rope-type yarn", ...asFlags(scaleArgs(yarn))] : ["--rope-type rope"];
  if (yarn) {
    const flags = asFlags({ ...scaleArgs(yarn), ...rampArgs(yarn, "yarn_") });
    return [...flags, !yarn.truncate && "--no-yarn-correction-range-round-to-int"];
  }
  return [
    scaling?.type === "llama3" && `--use-rope-scaling --rope-scaling-factor ${scaling.factor}`,
    scaling?.type === "linear" && `--rotary-seq-len-interpolation-factor ${scaling.factor}`,
  ];
}

/** The fields of `MLATransformerConfig` that the model needs, and that no flag sets. */
export function ropeWithoutFlags(model: Architecture): string[] {
  const [yarn, usual] = [yarnOf(model), rampArgs(YARN_DEFAULTS, "")];
  if (!yarn || !isLatent(model)) return [];
  return Object.entries(rampArgs(yarn, "")).flatMap(([name, value]) =>
    value === usual[name] ? [] : `${name}=${value}`,
  );
}
