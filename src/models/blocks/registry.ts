import { attention } from "./attention.ts";
import type { Block, OuterModule, Stack } from "./block.ts";
import { decoderStack, finalNorm, outputLayer, positionEmbeddings, wordEmbeddings } from "./decoder.ts";
import { experts } from "./experts.ts";
import { mlp } from "./mlp.ts";
import { sharedExperts } from "./shared-experts.ts";

/** In the order a layer registers them. A block comes after the one that it replaces. */
export const BLOCKS: readonly Block[] = [attention, mlp, experts, sharedExperts];

/** In the order a model registers them. */
export const MODEL_PARTS: readonly (OuterModule | Stack)[] = [
  wordEmbeddings,
  positionEmbeddings,
  decoderStack,
  finalNorm,
  outputLayer,
];

export const STACKS = MODEL_PARTS.filter((part) => "isStacked" in part);
