import type { OutputFile } from "../engine/plan.ts";
import type { ReadOptions } from "../engine/read.ts";
import type { Naming } from "../models/naming.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import type { Tracker } from "../storage/staging/tracker.ts";

/** Options that shape one format's output. */
export interface FormatOptions {
  /** For `dcp` and `paddle`: cut each tensor as this many FSDP ranks would. By default, as many as wrote the source. */
  ranks?: number;
  /** For `dcp`: write a run folder whose `release` step holds the weights alone, nested under `model`. */
  release?: boolean;
  /** A Hugging Face `config.json`, or a folder with one. A tokenizer beside it comes too, if the source has none. */
  config?: string;
  /**
   * For formats that take any names: give a known model family's weights and optimizer state these. By default names
   * are kept, except that `release` and `config` turn Megatron's into those of `transformers`.
   */
  names?: Naming;
  /** For `hf`: the most bytes in one file, unless a single tensor is larger. The default is 5 GB. */
  maxShardSize?: number;
  /** For `hf`: store linear layers as block-scaled float8, in the scheme of the config if it has one. */
  quantize?: "fp8";
  /** For `megatron` and `megatron-torch`: the tensor-parallel degree. Each degree is by default the source's. */
  tp?: number;
  /** The pipeline-parallel degree. */
  pp?: number;
  /** The number of virtual stages on each pipeline rank. */
  vpp?: number;
  /** Megatron's layout of uneven stages, such as `Et|ttL`. Without `pp` or `vpp`, each stage is a pipeline rank. */
  pipelineLayout?: string;
  /** The expert-parallel degree. */
  ep?: number;
  /** The data-parallel degree. Left out, it grows to a multiple of `ep` where it must. */
  dp?: number;
  /** Whose names for the norms to write: Transformer Engine's or Megatron's own. By default the source's, else `te`. */
  spec?: "te" | "local";
}

export interface WriteContext {
  readonly options: FormatOptions;
  /** Takes every entry and side file that the output does not hold. */
  readonly report: Report;
  /** For the few checks that need values before anything is written. */
  readonly reading: ReadOptions;
}

/** What a writer declares. It moves no tensor data itself. The last file is the one that makes a folder whole. */
export type Output =
  | { readonly kind: "file"; readonly segments: OutputFile["segments"] }
  | { readonly kind: "folder"; readonly files: readonly OutputFile[] }
  | {
      readonly kind: "run";
      /** The folder inside the run that holds the files. */
      readonly step: string;
      readonly files: readonly OutputFile[];
      readonly tracker: Tracker;
      /** The step that a run's second tracker names, as the first would spell it. */
      readSecondTracker?(file: Place): Promise<string>;
    };

export type Writer = (snapshot: Snapshot, context: WriteContext) => Promise<Output>;
