// The `args` that Megatron saves, and what they say about a job's layout.
import {
  attributesOf,
  entriesOf,
  numberOf,
  type PyDict,
  PyGlobal,
  PyObject,
  type PyValue,
} from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_RANKS } from "../../limits.ts";
import type { Unevenness } from "./pipeline.ts";
import type { Degrees } from "./ranks.ts";

const NAMESPACE = new PyGlobal("argparse", "Namespace");

export class Args {
  readonly #fields: PyDict;

  constructor(namespace?: PyValue) {
    this.#fields = entriesOf(namespace) ?? attributesOf(namespace) ?? new Map();
  }

  /** The field, unless it is absent or `None`. */
  get(name: string): PyValue | undefined {
    return this.#fields.get(name) ?? undefined;
  }

  number(name: string): number | undefined {
    return numberOf(this.get(name));
  }

  flag(name: string): boolean {
    return this.get(name) === true;
  }

  with(changes: Record<string, PyValue>): Args {
    return new Args(new Map([...this.#fields, ...Object.entries(changes)]));
  }

  withDefaults(defaults: Record<string, PyValue>): Args {
    return this.with(Object.fromEntries(Object.entries(defaults).filter(([name]) => this.get(name) === undefined)));
  }

  toNamespace(): PyValue {
    return new PyObject("new", NAMESPACE, [], this.#fields);
  }

  get degrees(): Degrees {
    const degree = (name: string, otherwise = 1): number => {
      const value = this.number(name) ?? otherwise;
      if (Number.isInteger(value) && value >= 1) return value;
      throw new RestitchError("damaged", `args.${name} is ${value}`);
    };
    const tp = degree("tensor_model_parallel_size");
    const degrees = {
      tp,
      pp: degree("pipeline_model_parallel_size"),
      vpp: degree("virtual_pipeline_model_parallel_size"),
      ep: degree("expert_model_parallel_size"),
      etp: degree("expert_tensor_parallel_size", tp),
      dp: degree("data_parallel_size") * degree("context_parallel_size"),
    };
    if (degrees.pp * degrees.vpp * Math.max(tp * degrees.dp, degrees.etp * degrees.ep) <= MAX_RANKS) return degrees;
    throw new RestitchError("unsupported", `its parallel degrees come to over ${MAX_RANKS} ranks`);
  }

  get unevenness(): Unevenness {
    const layout = this.get("pipeline_model_parallel_layout");
    const [pattern] = String(this.get("hybrid_layer_pattern")).split("/");
    const hybridStages = pattern.includes("|") ? pattern.replace(/[^|]/g, "t") : undefined;
    return {
      first: this.number("decoder_first_pipeline_num_layers"),
      last: this.number("decoder_last_pipeline_num_layers"),
      countsEmbedding: this.flag("account_for_embedding_in_pipeline_split"),
      countsLoss: this.flag("account_for_loss_in_pipeline_split"),
      layout: typeof layout === "string" ? layout : hybridStages,
    };
  }

  /** Whether each data-parallel rank owns entire parameters. */
  get isLayerWise(): boolean {
    return this.flag("use_layer_wise_distributed_optimizer") || String(this.get("optimizer")).startsWith("dist_");
  }

  /** The size at which the first chunk of the first pipeline rank closes a bucket. Others never do. */
  bucketSize(parametersOnRank: number): number | undefined {
    if (!this.flag("overlap_grad_reduce")) return undefined;
    const buckets = this.number("ddp_num_buckets");
    if (buckets) return Math.floor(parametersOnRank / buckets);
    return this.number("ddp_bucket_size") ?? Math.max(40_000_000, 1_000_000 * this.degrees.dp);
  }
}
