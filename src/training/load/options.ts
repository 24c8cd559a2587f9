import type { Resources } from "../../engine/budget.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import type { Naming } from "../../models/naming.ts";
import type { RuleOptions } from "../../rules/rule.ts";
import type { AllowKind } from "../../state/allow.ts";
import type { Communicator } from "../reshard/communicator.ts";

/** Options of {@link Checkpointer.load}. Every rank passes the same. */
export interface LoadOptions extends RuleOptions {
  /** Load from this file, folder or run folder, in any format that `open` reads, rather than from the run. */
  from?: string;
  /** Which step of the run. By default, the one its tracker names. */
  iteration?: number | "release";
  /** If the tracker's step is not complete, load the newest that is, rather than throw. */
  fallback?: boolean;
  /** Load `model` alone and report iteration 0, as for a release, to start a new run from these weights. */
  finetune?: boolean;
  /**
   * Whether it is an error that the checkpoint lacks part of the state, or that the state has no place for a trained
   * weight or for an entry of one of its Maps and arrays. The default is true.
   */
  strict?: boolean;
  /** The names that the state gives a known model family's weights, such as `transformers` for fused experts. */
  names?: Naming;
  /** A Hugging Face `config.json`, or a folder with one, for a change of names where the checkpoint has none. */
  config?: string;
  /** Convert between floating dtypes, where a difference is otherwise an error. */
  cast?: boolean;
  /** Lossy results to accept. With `overflow`, a cast may turn a value that is too large into infinity. */
  allow?: readonly AllowKind[];
  /**
   * By default every stored checksum is checked as the bytes pass, so a failure leaves the state part filled. `true`
   * checks in a pass of its own, before the state changes. `false` checks none.
   */
  verify?: boolean;
  /**
   * Which ranks read files. With `all`, the default, each reads its own bytes from storage that all can see. With
   * `first`, rank 0 reads for all. With `any`, each file is read by some rank that sees it.
   */
  readers?: "all" | "first" | "any";
  /** How bytes travel when ranks read for each other. The default is `point-to-point`. */
  communicator?: Communicator;
}

/** What the steps of a load go by. */
export interface LoadSettings extends LoadOptions, Resources {
  /** The step that it is, where its folder's name does not say. */
  assumedIteration?: Iteration;
}

export function isModelOnly(iteration: Iteration | undefined, { finetune }: LoadOptions): boolean {
  return iteration === "release" || finetune === true;
}

/** How the ranks' own state fared. It cannot be resharded, so on another number of ranks some does not follow. */
export interface ExtraStateReport {
  /** Whether this rank's was loaded. */
  readonly loaded: boolean;
  /** Ranks of this job for which none was saved. Theirs is as it was. */
  readonly missingRanks: number[];
  /** Ranks that saved some, and that this job does not have. */
  readonly unusedRanks: number[];
}

/** What a load did. */
export interface LoadResult {
  /** The number of steps done. It is 0 for a release, for `finetune`, and for a checkpoint that is no step of a run. */
  readonly iteration: number;
  /** Whether it was a release, so that only `model` was loaded. */
  readonly release: boolean;
  /** Names that some rank's state has and the checkpoint lacks. They are as they were. */
  readonly missing: string[];
  /** Names in the checkpoint that no rank asked for. */
  readonly unused: string[];
  /** Set if the state has `extraState`, except for a release or `finetune`. */
  readonly extraState: ExtraStateReport | undefined;
  /** What is worth logging, such as a fall back to an older step. */
  readonly warnings: string[];
}
