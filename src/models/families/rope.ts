// Rotary embeddings in a Hugging Face config.
import { float } from "../../encodings/pickle/values.ts";
import type { JsonObject } from "../../storage/json.ts";
import { LLAMA3_SCALING, type Rope, YARN_DEFAULTS, type Yarn } from "../architecture.ts";
import type { Fields } from "../fields.ts";

const TYPES = { default: undefined, llama3: "llama3", linear: "linear", yarn: "yarn" } as const;
const ORIGINAL = "original_max_position_embeddings";

/** transformers 5 says `rope_parameters`. It still reads the older `rope_scaling` and `rope_theta`, in this order. */
export function ropeFields(config: Fields): Fields {
  return config.inner(Object.keys(config.get("rope_scaling") ?? {}).length > 0 ? "rope_scaling" : "rope_parameters");
}

/** Only some families heed `partial_rotary_factor`. */
export function readRope(config: Fields, mayBePartial = false): Rope {
  const rope = ropeFields(config);
  const base = rope.number("rope_theta", config.number("rope_theta", 10000));
  const type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", TYPES, "default");
  rope.expect({ full_attention: undefined, sliding_attention: undefined });
  const stating = rope.has("partial_rotary_factor") ? rope : config;
  const share = stating.number("partial_rotary_factor", 1);
  if (share !== 1 && !mayBePartial) stating.reject("partial_rotary_factor");
  else if (share !== 1 && type === "yarn") stating.reject("partial_rotary_factor", "where Megatron's YaRN rotates all");
  const fraction = share === 1 ? undefined : share;
  if (type === "yarn") return { base, fraction, scaling: readYarn(rope, config) };
  if (type === "llama3") {
    for (const [key, value] of Object.entries(LLAMA3_SCALING)) {
      if (rope.get(key) !== value) rope.reject(key, `where Megatron always uses ${value}`);
    }
    config.expect({ [ORIGINAL]: LLAMA3_SCALING[ORIGINAL] });
  }
  if (type === "linear" && !Number.isInteger(rope.number("factor")))
    rope.reject("factor", "where Megatron takes a whole number");
  return { base, fraction, scaling: type && { type, factor: rope.number("factor") } };
}

function readYarn(rope: Fields, config: Fields): Yarn | undefined {
  const positions = config.size("max_position_embeddings");
  const originalPositions = config.size(ORIGINAL, rope.size(ORIGINAL, positions));
  const factor = rope.number("factor", positions / originalPositions);
  const [mscale, mscaleAllDim] = [rope.number("mscale", 0), rope.number("mscale_all_dim", 0)];
  rope.expect({ attention_factor: undefined });
  if (mscaleAllDim && !mscale) rope.reject("mscale_all_dim", "without mscale");
  if (factor === 1) return undefined;
  return {
    type: "yarn",
    factor,
    originalPositions,
    betaFast: rope.number("beta_fast", 0) || YARN_DEFAULTS.betaFast,
    betaSlow: rope.number("beta_slow", 0) || YARN_DEFAULTS.betaSlow,
    truncate: rope.flag("truncate", true),
    // transformers heeds neither without the other.
    mscale: mscaleAllDim ? mscale : 1,
    mscaleAllDim,
  };
}

/** In the older spelling, which transformers 4 and 5 both read. */
export function writeRope({ base, fraction, scaling }: Rope = { base: 10000 }): JsonObject {
  const llama3 = { ...LLAMA3_SCALING, low_freq_factor: float(1), high_freq_factor: float(4) };
  const more = scaling?.type === "yarn" ? writeYarn(scaling) : scaling?.type === "llama3" && llama3;
  return {
    rope_theta: float(base),
    rope_scaling: scaling ? { rope_type: scaling.type, factor: float(scaling.factor), ...more } : null,
    partial_rotary_factor: fraction,
  };
}

function writeYarn({ originalPositions, betaFast, betaSlow, truncate, mscale, mscaleAllDim }: Yarn): JsonObject {
  return {
    [ORIGINAL]: originalPositions,
    beta_fast: float(betaFast),
    beta_slow: float(betaSlow),
    ...(!truncate && { truncate }),
    ...(mscaleAllDim && { mscale: float(mscale), mscale_all_dim: float(mscaleAllDim) }),
  };
}
