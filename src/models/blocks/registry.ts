import { attention } from "./attention.ts";
import type { Block, OuterModule, Stack } from "./block.ts";
import {
  decoderStack,
  finalNorm,
  hybridFinalNorm,
  outputLayer,
  positionEmbeddings,
  wordEmbeddings,
} from "./decoder.ts";
import { deltaNet } from "./delta-net.ts";
import { experts } from "./experts.ts";
import { latentAttention } from "./latent-attention.ts";
import { mamba } from "./mamba.ts";
import { mlp } from "./mlp.ts";
import { mtpStack } from "./mtp.ts";
import { sharedExperts } from "./shared-experts.ts";
import { VISION_PARTS } from "./vision.ts";

/** In the order a layer registers them. A block comes after the one that it replaces. */
export const BLOCKS: readonly Block[] = [attention, latentAttention, deltaNet, mamba, mlp, experts, sharedExperts];

/** In the order a model registers them. */
export const MODEL_PARTS: readonly (OuterModule | Stack)[] = [
  ...VISION_PARTS,
  wordEmbeddings,
  positionEmbeddings,
  decoderStack,
  finalNorm,
  hybridFinalNorm,
  mtpStack,
  outputLayer,
];

export const STACKS = MODEL_PARTS.filter((part) => "isStacked" in part);
