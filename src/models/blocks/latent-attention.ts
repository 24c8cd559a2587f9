// DeepSeek's multi-head latent attention, which projects down to a low rank and then up to the heads.
import { eachLayer } from "../architecture.ts";
import { attention, CORE_ATTENTION, PROJECTION } from "./attention.ts";
import { asFlags, type Block, normShapes, weightShapes } from "./block.ts";
import { type CutContext, columnParallel, type Module, norm, REPLICATED, ROWS, rowParallel } from "./module.ts";

export interface LatentAttention {
  readonly heads: number;
  /** Without it, queries are projected in one step. */
  readonly queryRank?: number;
  readonly keyValueRank: number;
  /** The parts of a head's query and key that are not rotated, and that are. */
  readonly plainSize: number;
  readonly rotarySize: number;
  readonly valueSize: number;
}

const [QUERY, QUERY_DOWN, QUERY_UP, KV_DOWN, KV_UP] = ["q", "q_down", "q_up", "kv_down", "kv_up"].map(
  (part) => `self_attention.linear_${part}_proj`,
);
const [QUERY_NORM, KV_NORM] = ["self_attention.q_layernorm", "self_attention.kv_layernorm"];
const directQuery = columnParallel(QUERY);

/** Transformer Engine's spec keeps it whole. Older releases cut it there too, which a rank's shapes show. */
function downProjection(name: string, wholeRows: (context: CutContext) => number): Module {
  return columnParallel(name, {
    cut: (context) => (context.spec === "local" || context.shape[0] < wholeRows(context) ? ROWS : "replicated"),
  });
}

const keyValueRows = ({ shapeOf, args }: CutContext): number =>
  (shapeOf("linear_kv_up_proj.weight")?.[1] ?? 0) + (args.number("qk_pos_emb_head_dim") ?? 1);

export const latentAttention: Block<LatentAttention> = {
  name: "latentAttention",
  replaces: attention.name,
  modules: [
    norm("input_layernorm"),
    CORE_ATTENTION,
    rowParallel(PROJECTION),
    { ...directQuery, parameters: { layer_norm_weight: REPLICATED, ...directQuery.parameters } },
    downProjection(QUERY_DOWN, ({ shapeOf }) => shapeOf("linear_q_up_proj.weight")?.[1] ?? 0),
    columnParallel(QUERY_UP),
    downProjection(KV_DOWN, keyValueRows),
    columnParallel(KV_UP),
    norm(QUERY_NORM, QUERY_UP),
    norm(KV_NORM, KV_UP),
  ],
  readArgs(args, layers) {
    if (!args.flag("multi_latent_attention")) return undefined;
    args.expect({ qk_layernorm: true, window_size: null, attention_output_gate: false, softmax_type: "vanilla" });
    return {
      heads: args.size("num_attention_heads"),
      queryRank: args.optionalSize("q_lora_rank"),
      keyValueRank: args.size("kv_lora_rank", 32),
      plainSize: args.size("qk_head_dim", 128),
      rotarySize: args.size("qk_pos_emb_head_dim", 64),
      valueSize: args.size("v_head_dim", 128),
      layers: eachLayer(layers),
    };
  },
  writeArgs: (settings) => ({ multi_latent_attention: true, qk_layernorm: true, ...sizeArgs(settings) }),
  flags: (settings) => ["--multi-latent-attention --qk-layernorm", ...asFlags(sizeArgs(settings))],
  shapes({ heads, queryRank, keyValueRank, plainSize, rotarySize, valueSize }, model) {
    const [hidden, queries] = [model.hiddenSize, heads * (plainSize + rotarySize)];
    return {
      ...normShapes("input_layernorm", model),
      ...weightShapes(PROJECTION, [hidden, heads * valueSize], model.bias === "all"),
      ...(queryRank === undefined
        ? weightShapes(QUERY, [queries, hidden])
        : {
            ...weightShapes(QUERY_DOWN, [queryRank, hidden]),
            ...normShapes(QUERY_NORM, model, queryRank),
            ...weightShapes(QUERY_UP, [queries, queryRank]),
          }),
      ...weightShapes(KV_DOWN, [keyValueRank + rotarySize, hidden]),
      ...normShapes(KV_NORM, model, keyValueRank),
      ...weightShapes(KV_UP, [heads * (plainSize + valueSize), keyValueRank]),
    };
  },
};

function sizeArgs(settings: LatentAttention): Record<string, number | null> {
  return {
    q_lora_rank: settings.queryRank ?? null,
    kv_lora_rank: settings.keyValueRank,
    qk_head_dim: settings.plainSize,
    qk_pos_emb_head_dim: settings.rotarySize,
    v_head_dim: settings.valueSize,
  };
}
