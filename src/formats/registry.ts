// Every format that is read or written. A new one is a folder of its own and a line here.

import type { Naming } from "../models/naming.ts";
import { dcpReader, safetensorsReader, shardedSafetensorsReader, torchReader } from "./dcp/format.ts";
import { deepSpeedReader } from "./deepspeed/reader.ts";
import { perRankReader } from "./fsdp/files.ts";
import { huggingFaceReader } from "./huggingface/reader.ts";
import { megatronReader, megatronTorchReader } from "./megatron/files.ts";
import { paddleFileReader, paddleFolderReader } from "./paddle/format.ts";
import type { FileReader, FolderReader } from "./reader.ts";
import type { FormatOptions, Writer } from "./writer.ts";

/** The first that recognizes a folder reads it, so the more specific come first. */
export const FOLDER_READERS: readonly FolderReader[] = [
  paddleFolderReader,
  megatronReader,
  megatronTorchReader,
  dcpReader,
  perRankReader,
  deepSpeedReader,
  huggingFaceReader,
  shardedSafetensorsReader,
];

export const FILE_READERS: readonly FileReader[] = [paddleFileReader, safetensorsReader, torchReader];

/** A format that `convert` writes. */
export type OutputFormat =
  "safetensors" | "torch" | "hf" | "peft" | "dcp" | "megatron" | "megatron-torch" | "paddle" | "deepspeed";

export interface Target {
  /** Endings of a destination's name that imply this format. */
  readonly extensions?: readonly string[];
  /** The options that mean something for it. Any other is refused. */
  readonly options?: readonly (keyof FormatOptions)[];
  /** The names that it gives a model's weights, if it is bound to some. */
  readonly naming?: Naming;
  /** Whether, with these options, it holds nothing but weights. */
  readonly weightsOnly?: (options: FormatOptions) => boolean;
  /** Whether it keeps a float32 master beside each trained weight. */
  readonly hasMasters?: boolean;
  /** The names of objects that describe the model, which it needs even where only weights are asked for. */
  readonly needs?: readonly string[];
  /** `name` is that of the destination. */
  readonly load: (name: string) => Promise<Writer>;
}

const MEGATRON = {
  options: ["tp", "pp", "vpp", "ep", "dp", "spec", "config"],
  naming: "megatron",
  hasMasters: true,
  needs: ["args"],
} as const;
const PADDLE_FILES = [".pdparams", ".pdopt", ".pdtensor"];

export const TARGETS: Record<OutputFormat, Target> = {
  safetensors: {
    extensions: [".safetensors"],
    options: ["names"],
    load: async () => (await import("./safetensors/target.ts")).writeSafetensors,
  },
  torch: {
    extensions: [".pt", ".pth", ".bin"],
    options: ["names"],
    load: async () => (await import("./torch/target.ts")).writeTorch,
  },
  hf: {
    options: ["config", "maxShardSize"],
    naming: "hf",
    weightsOnly: () => true,
    load: async () => (await import("./huggingface/write.ts")).writeHuggingFace,
  },
  peft: {
    options: ["config"],
    weightsOnly: () => true,
    load: async () => (await import("./peft/write.ts")).writePeft,
  },
  dcp: {
    options: ["ranks", "release", "config", "names"],
    weightsOnly: ({ release }) => release === true,
    load: async () => (await import("./dcp/target.ts")).writeDcp,
  },
  megatron: { ...MEGATRON, load: async () => (await import("./megatron/write-dist.ts")).writeMegatron },
  "megatron-torch": { ...MEGATRON, load: async () => (await import("./megatron/write-ranks.ts")).writeMegatronTorch },
  paddle: {
    extensions: PADDLE_FILES,
    options: ["ranks"],
    async load(name) {
      const { writePaddleFile, writePaddleFolder } = await import("./paddle/target.ts");
      return PADDLE_FILES.some((ending) => name.endsWith(ending)) ? writePaddleFile : writePaddleFolder;
    },
  },
  deepspeed: {
    options: ["config", "names"],
    hasMasters: true,
    load: async () => (await import("./deepspeed/write.ts")).writeDeepSpeed,
  },
};

/** Names that are part of a checkpoint folder in some format. A folder with any other is never replaced. */
export const CHECKPOINT_FILES: readonly RegExp[] = [
  /^\.import\.json$/,
  /\.(distcp|metadata|safetensors)$|\.index\.json$/,
  /^\d+\.metadata\.lock$/,
  /^(mp_rank_[\d_]+|common\.pt|metadata\.json|integrity\.json)$/,
  /^(pytorch_model.*\.bin|extra_state)$/,
  /^zero$|_(model|optim)_states\.pt$|_world_size_\d+_rank_\d+\.pt$/,
];
