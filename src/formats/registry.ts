// Every format that is read or written. A new one is a folder of its own, listed here.
import { dcp } from "./dcp/format.ts";
import { deepSpeed } from "./deepspeed/format.ts";
import type { Format, Target } from "./format.ts";
import { perRankFsdp } from "./fsdp/format.ts";
import { huggingFace } from "./huggingface/format.ts";
import { megatron, megatronTorch, verlMegatron } from "./megatron/format.ts";
import { nemoArchive } from "./nemo/format.ts";
import { orbax } from "./orbax/format.ts";
import { paddle } from "./paddle/format.ts";
import { peft } from "./peft/format.ts";
import { safetensors } from "./safetensors/format.ts";
import { shardedSafetensors } from "./sharded-safetensors/format.ts";
import { torch } from "./torch/format.ts";
import { torchCheckpointing } from "./torch-checkpointing/format.ts";
import { trainerFsdp } from "./trainer/format.ts";
import { unsupported } from "./unsupported/format.ts";

/** The first that recognizes a path reads it, so the more specific come first. */
const LISTED = [
  paddle,
  megatron,
  megatronTorch,
  verlMegatron,
  dcp,
  perRankFsdp,
  deepSpeed,
  trainerFsdp,
  huggingFace,
  peft,
  shardedSafetensors,
  orbax,
  safetensors,
  torch,
  nemoArchive,
  unsupported,
  torchCheckpointing,
] as const;

export const FORMATS: readonly Format[] = LISTED;

/** A format that `convert` writes. */
export type OutputFormat = Extract<(typeof LISTED)[number], { target: Target }>["name"];

export const TARGETS = Object.fromEntries(
  FORMATS.flatMap(({ name, target }) => (target ? [[name, target]] : [])),
) as Record<OutputFormat, Target>;

/** Names that are part of a checkpoint folder in some format, or that `import` leaves in one. */
export const CHECKPOINT_FILES: readonly RegExp[] = [/^\.import\.json$/, ...FORMATS.flatMap(({ files = [] }) => files)];

/** The files that make a folder a checkpoint in some format. */
export const INDEX_FILES: readonly string[] = FORMATS.flatMap(({ indexes = [] }) => indexes);
