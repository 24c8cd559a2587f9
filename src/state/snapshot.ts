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

/** What a format knows of its files that the checks need. File names are those in the snapshot's folder. */
export interface Evidence {
  /** The file that a save writes last, and that has no checksum. */
  readonly index?: string;
  /** Parses the parts of the index that the reader passed over, and that the framework would fail on. */
  checkIndex?(): Promise<unknown>;
  /** A JSON file with the SHA-256 of each other file. */
  readonly manifest?: string;
  /** Other files that claim to hold the same weights. */
  readonly otherCopies?: readonly { readonly file: string; read(): Promise<readonly Entry[]> }[];
  /** Whether weights of shape [0] are by design, as among the stored keys of ZeRO-3. */
  readonly storesPlaceholders?: boolean;
  /** The entries as they are stored, where those hold more than the logical view. */
  readStored?(): Promise<readonly Entry[]>;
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
  /** The top-level keys that Lightning keeps in `meta.pt`, apart from the rest. */
  readonly metaKeys?: readonly string[];
  /** Other files of the checkpoint, such as a config or per-rank state, by their path inside it. */
  readonly sideFiles: ReadonlyMap<string, ByteSource>;
  /** What the writer of a safetensors file noted in its header, such as a LoRA's training settings. */
  readonly notes?: ReadonlyMap<string, string>;
  /** Weights that it lists and has no values for. They have no entries. */
  readonly unsavedWeights?: readonly string[];
  readonly optimizer?: OptimizerSettings;
  /** What only values can prove. A job runs those that guard the entries it reads. */
  readonly checks?: readonly ValueCheck[];
  readonly evidence?: Evidence;
  /** How many ranks wrote it. */
  readonly ranks?: number;
  /** Set where shapes are only as large as the shards found, so that missing last ranks would leave no hole. */
  readonly mayLackLastRanks?: boolean;
  /** Which step of a run folder it is. */
  readonly iteration?: number | "release";
  /** The warnings that tell of stored tensors which could not be read. A conversion does not pass over these. */
  readonly losses?: readonly string[];
  /** What a user should know about how it was read. */
  readonly warnings?: readonly string[];
}
