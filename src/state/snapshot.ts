import type { PyDict, PyValue } from "../encodings/pickle/values.ts";
import type { ByteSource } from "../tensor/source.ts";
import type { ValueCheck } from "./checks.ts";
import type { Entry } from "./entry.ts";

/** What another framework needs, besides the tensors that roles point out, to take over an optimizer. */
export interface OptimizerSettings {
  /** How many updates it has made, where that is one number for all parameters. */
  readonly step?: number;
  /** In the optimizer's order. `options` are such as `lr`, `betas` and `weight_decay`, under torch's names. */
  readonly groups: readonly { readonly parameters: readonly string[]; readonly options: PyDict }[];
}

/** A checkpoint, whatever wrote it: named values, and the files that go with them. */
export interface Snapshot {
  /** As `inspect` prints it. */
  readonly format: string;
  /** The file or folder that holds it, for messages. */
  readonly origin: string;
  readonly entries: readonly Entry[];
  /** Whose names its weights have, where the format settles that: a published folder's, or Megatron's. */
  readonly naming?: "hf" | "megatron";
  /** Whether a Linear weight is `[in, out]`, where torch has `[out, in]`. */
  readonly transposedLinear?: boolean;
  /** The nested state as it was stored, if it was, so that containers keep their types when it is nested again. */
  readonly tree?: PyValue;
  /** Other files of the checkpoint, such as a config or per-rank state, by their path inside it. */
  readonly sideFiles: ReadonlyMap<string, ByteSource>;
  /** What the writer of a safetensors file noted in its header, such as a LoRA's training settings. */
  readonly notes?: ReadonlyMap<string, string>;
  readonly optimizer?: OptimizerSettings;
  /** What only values can prove. A job runs those that guard the entries it reads. */
  readonly checks?: readonly ValueCheck[];
  /** How many ranks wrote it. */
  readonly ranks?: number;
  /** Which step of a run folder it is. */
  readonly iteration?: number | "release";
  /** What a user should know about how it was read. */
  readonly warnings?: readonly string[];
}
