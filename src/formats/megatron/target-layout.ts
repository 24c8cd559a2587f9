// Chooses the degrees to write, refuses impossible ones, and restates `args` for them.

import { abridged } from "../../collections.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { assertPositiveIntegers, RestitchError } from "../../errors.ts";
import { flagOf } from "../../models/blocks/block.ts";
import { mtpStack } from "../../models/blocks/mtp.ts";
import { option } from "../../option-names.ts";
import { canCut } from "../../tensor/layouts/tensor-parallel.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { FormatOptions } from "../writer.ts";
import type { Args } from "./args.ts";
import { leastCommonMultiple } from "./buckets.ts";
import { Modules } from "./modules.ts";
import { expertOf, isVocabulary } from "./names.ts";
import { countInStages, objectionToLayout, stageLengths, suggestLayout } from "./pipeline.ts";

type Weights = ReadonlyMap<string, Tensor>;

const MAX_SUGGESTED = 128;

/** The `args` that split layers into stages, each with its value for an even split into one chunk. */
const EVEN_STAGES = {
  num_layers_per_virtual_pipeline_stage: null,
  num_virtual_stages_per_pipeline_rank: null,
  decoder_first_pipeline_num_layers: null,
  decoder_last_pipeline_num_layers: null,
  account_for_embedding_in_pipeline_split: false,
  account_for_loss_in_pipeline_split: false,
  pipeline_model_parallel_layout: null,
};
export const STAGE_FIELDS = Object.keys(EVEN_STAGES);

/** `objection` says why a value of the degree will not do. */
function assertPossible(
  flag: string,
  value: number,
  objection: (value: number) => string | undefined,
  otherwise?: string,
): void {
  const reason = objection(value);
  if (reason === undefined) return;
  const possible = Array.from({ length: MAX_SUGGESTED }, (_, at) => at + 1).filter((other) => !objection(other));
  const hints = [possible.length > 0 && `These would work: ${option(flag)} ${abridged(possible, 12)}`, otherwise];
  throw new RestitchError("invalid", `${option(flag, value)} is impossible: ${reason}`, {
    hint: hints.filter(Boolean).join(". ") || undefined,
  });
}

/** The degrees that a layout's stages make. With neither given, each stage is a rank. */
function degreesOfLayout(
  layout: string,
  given: FormatOptions,
  layers: number,
  mtpLayers: number,
): { pp: number; vpp: number } {
  assertPositiveIntegers({ pp: given.pp, vpp: given.vpp });
  const stages = countInStages(layout, "t").length;
  const { pp = stages / (given.vpp ?? 1), vpp = stages / pp } = given;
  const fits = Number.isInteger(pp) && Number.isInteger(vpp) && pp * vpp === stages;
  const asked = (["pp", "vpp"] as const).flatMap((name) => (given[name] ? option(name, given[name]) : []));
  const reason = fits
    ? objectionToLayout(layout, layers, mtpLayers, pp)
    : `its ${stages} stages do not fit ${asked.join(" and ")}`;
  if (reason === undefined) return { pp, vpp };
  throw new RestitchError("invalid", `${option("pipelineLayout")} ${JSON.stringify(layout)} is impossible: ${reason}`, {
    hint: fits ? `This would work: '${suggestLayout(layers, mtpLayers, stages)}'` : undefined,
  });
}

/** `source`, changed to the layout that `options` ask for. An omitted degree keeps the source's where it can. */
export function withLayout(source: Args, weights: Weights, options: FormatOptions): Args {
  const modules = new Modules(weights, source);
  const { layers, experts } = modules;
  const old = source.degrees;
  const { tp = old.tp, ep = old.ep, pipelineLayout: layout } = options;
  const storedMtp = modules.stacks.get(mtpStack.name)?.layers ?? 0;
  const mtpLayers = storedMtp && (source.number("mtp_num_layers") ?? storedMtp);
  const { pp = old.pp, vpp = pp > 1 ? old.vpp : 1 } =
    layout === undefined ? options : degreesOfLayout(layout, options, layers, mtpLayers);
  assertPositiveIntegers({ tp, pp, vpp, ep, dp: options.dp });
  // Megatron does not cut experts that have biases, unless it is a release that did so for the source.
  const staysWhole =
    old.etp === 1 && [...weights.keys()].some((it) => it.endsWith(".bias") && expertOf(it) !== undefined);
  const etpAt = (ranks: number): number =>
    staysWhole || (old.etp !== old.tp && ranks % old.etp === 0) ? old.etp : ranks;
  const etp = etpAt(tp);
  assertPossible("tp", tp, (ranks) => objectionToTp(ranks, etpAt(ranks), weights, modules, source));

  const keepsStages = (ranks: number, chunks: number): boolean => !layout && ranks === old.pp && chunks === old.vpp;
  const lengthsAt = (ranks: number, chunks: number): number[] | undefined =>
    stageLengths(layers, ranks, chunks, keepsStages(ranks, chunks) ? source.unevenness : { layout });
  const isOnOneStage = modules.embeddingCopier !== undefined && !weights.has(modules.outputLayer);
  const objectionToStages = (ranks: number, chunks: number): string | undefined => {
    if (ranks === 1 && chunks > 1) return `virtual stages need ${option("pp")} above 1`;
    if (ranks > 1 && ranks !== old.pp && isOnOneStage)
      return "Megatron keeps a tied model with multi-token prediction on one stage";
    return lengthsAt(ranks, chunks) ? undefined : `${layers} layers do not divide into ${ranks * chunks} stages`;
  };
  const uneven =
    !layout && !isOnOneStage && pp > 1 && pp * vpp <= layers
      ? `For uneven stages, add ${option("pipelineLayout")} '${suggestLayout(layers, mtpLayers, pp * vpp)}'`
      : undefined;
  if (objectionToStages(pp, vpp))
    assertPossible("pp", pp, (ranks) => objectionToStages(ranks, layout ? vpp : 1), uneven);
  assertPossible("vpp", vpp, (chunks) => objectionToStages(pp, chunks), uneven);

  assertPossible("ep", ep, (ranks) =>
    ranks > 1 && (experts === 0 || experts % ranks !== 0) ? `the model has ${experts} experts` : undefined,
  );
  const cp = source.number("context_parallel_size") ?? 1;
  const leastDp = leastCommonMultiple(tp * cp, etp * ep) / (tp * cp);
  const dp = options.dp ?? leastCommonMultiple(old.dp / cp, leastDp);
  assertPossible("dp", dp, (ranks) => (ranks % leastDp !== 0 ? `EP ${ep} must divide the ranks` : undefined));

  const keepsSplit = keepsStages(pp, vpp) && STAGE_FIELDS.some((field) => source.get(field));
  const copiesOfDegrees: Record<string, PyValue> = {
    tensor_parallel_num_weight_shards: tp,
    expert_tensor_parallel_num_weight_shards: etp,
    transformer_pipeline_model_parallel_size: pp,
    ...(tp === 1 && { sequence_parallel: false }),
  };
  return source.with({
    ...Object.fromEntries(Object.entries(copiesOfDegrees).filter(([name]) => source.get(name) !== undefined)),
    ...(!keepsSplit && {
      ...EVEN_STAGES,
      ...(layout
        ? { pipeline_model_parallel_layout: layout }
        : { num_virtual_stages_per_pipeline_rank: vpp > 1 ? vpp : null }),
    }),
    ...hybridStages(source, lengthsAt(pp, vpp) ?? []),
    tensor_model_parallel_size: tp,
    pipeline_model_parallel_size: pp,
    virtual_pipeline_model_parallel_size: vpp > 1 ? vpp : null,
    expert_model_parallel_size: ep,
    expert_tensor_parallel_size: etp,
    data_parallel_size: dp,
    world_size: tp * pp * dp * cp,
  });
}

/** A hybrid model's stages are marked in its pattern, and Megatron takes no other word on them. */
function hybridStages(source: Args, lengths: readonly number[]): Record<string, PyValue> {
  const pattern = source.get("hybrid_layer_pattern");
  if (typeof pattern !== "string") return {};
  const symbols = [...pattern.replaceAll("|", "")];
  const stages = lengths.map((length) => symbols.splice(0, length).join(""));
  const hybrid_layer_pattern = stages.join("|") + symbols.join("");
  return { ...EVEN_STAGES, hybrid_layer_pattern };
}

function objectionToTp(tp: number, etp: number, weights: Weights, modules: Modules, args: Args): string | undefined {
  const heads = args.number("num_attention_heads") ?? tp;
  const groups = (args.flag("group_query_attention") ? args.number("num_query_groups") : undefined) ?? heads;
  if (heads % tp !== 0) return `the model has ${heads} attention heads`;
  if (groups % tp !== 0 && tp % groups !== 0) return `the model has ${groups} query groups`;
  for (const [name, { shape }] of weights) {
    const units = modules.dividedBy(name);
    if (units && (args.number(units) ?? tp) % tp !== 0) return `args.${units} is ${args.number(units)}`;
    const cut = isVocabulary(name) ? undefined : modules.findCut(name);
    if (typeof cut !== "object" || canCut(shape, cut, expertOf(name) === undefined ? tp : etp)) continue;
    const least = (shape[cut.axis] * Math.min(...cut.parts)) / cut.parts.reduce((sum, part) => sum + part);
    return `it does not divide the ${least} ${cut.axis === 0 ? "rows" : "columns"} of ${name}`;
  }
  return undefined;
}

/** The flags that give a Megatron job this layout. */
export function layoutFlags(args: Args): string[] {
  const { tp, pp, ep, etp } = args.degrees;
  const pattern = String(args.get("hybrid_layer_pattern"));
  const stages = STAGE_FIELDS.flatMap((field) => {
    const value = args.get(field);
    if (typeof value === "number" || typeof value === "string")
      return `${flagOf(field)} ${typeof value === "string" ? `'${value}'` : value}`;
    return value === true ? flagOf(field) : [];
  });
  return [
    `--tensor-model-parallel-size ${tp}`,
    `--pipeline-model-parallel-size ${pp}`,
    ...stages,
    ...(pattern.includes("|") ? [`--hybrid-layer-pattern='${pattern}'`] : []),
    ...(ep > 1 || args.get("num_experts") ? [`--expert-model-parallel-size ${ep}`] : []),
    ...(etp !== tp ? [`--expert-tensor-parallel-size ${etp}`] : []),
  ];
}
