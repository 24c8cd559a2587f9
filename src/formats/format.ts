import type { Naming } from "../models/naming.ts";
import type { Place } from "../storage/place.ts";
import type { FallbackReader, FileReader, FolderReader } from "./reader.ts";
import type { RunLayout } from "./run-folder.ts";
import type { FormatOptions, Writer } from "./writer.ts";

/** All that other rooms know of a format. Every command loads it, so it imports what is heavy only when called. */
export interface Format {
  /** For `--to`. A reader says in `Snapshot.format` what it has read. */
  readonly name: string;
  /** The names inside its folders. A folder that holds any other is never replaced or pruned. */
  readonly files?: readonly RegExp[];
  /** In place of `files`, where names come from tensors: whether `path` is its own, among all `paths` in a folder. */
  readonly owns?: (path: string, paths: ReadonlySet<string>) => boolean;
  /** The files that make its folder a checkpoint: looked for where there is no listing, and removed first. */
  readonly indexes?: readonly string[];
  /** Files that its trainer writes on every node, each with some facts about that node. */
  readonly perNode?: readonly string[];
  readonly folder?: FolderReader;
  readonly fallback?: FallbackReader;
  readonly file?: FileReader;
  /** For a file that another format reads, and that holds only one rank's shards: the folder of its checkpoint. */
  readonly wholeOf?: (file: Place) => Promise<Place | undefined>;
  readonly target?: Target;
  /** Whether a training job loads it as it is, at any parallel layout. */
  readonly loadsAtAnyLayout?: boolean;
  /** Its trainer's run folder, if that has step names or a tracker of its own. */
  readonly run?: RunLayout;
}

/** What a writer, or a job that loads, needs of the state that it is given. */
export interface Requirements {
  /** The names that it gives a model's weights, if it is bound to some. */
  readonly naming?: Naming;
  /** Whether, with these options, it holds nothing but weights. */
  readonly weightsOnly?: (options: FormatOptions) => boolean;
  /** Whether it must know which weights were trained, even where their optimizer state is left out. */
  readonly needsTrained?: boolean;
  /** Whether it keeps a float32 master beside each trained weight. */
  readonly hasMasters?: boolean;
  /** The names of objects that describe the model, which it needs even where only weights are asked for. */
  readonly needs?: readonly string[];
  /** Whether optimizer state is to be arranged as torch's `get_state_dict` does. */
  readonly torchStateDict?: boolean;
  /** Whether a Linear weight is `[in, out]`, where torch has `[out, in]`. */
  readonly transposedLinear?: boolean;
  /** Whether it only holds tensors, and says nothing of whose model they are for. */
  readonly isPlainFile?: boolean;
}

/** How a format is written. */
export interface Target extends Requirements {
  /** Endings of a destination's name that imply this format. */
  readonly extensions?: readonly string[];
  /** The options that mean something for it. Any other is refused. */
  readonly options?: readonly (keyof FormatOptions)[];
  /** Whether it has a place for `Snapshot.notes`. */
  readonly keepsNotes?: boolean;
  /** `name` is that of the destination. */
  readonly load: (name: string) => Promise<Writer>;
}
