import { deepseekV3, kimiK2 } from "./families/deepseek-v3.ts";
import { gemma3Text } from "./families/gemma3.ts";
import { glm4Moe } from "./families/glm4-moe.ts";
import { gptOss } from "./families/gpt-oss.ts";
import { gpt2 } from "./families/gpt2.ts";
import { llama } from "./families/llama.ts";
import { mistral } from "./families/mistral.ts";
import { mixtral } from "./families/mixtral.ts";
import { nemotronH } from "./families/nemotron-h.ts";
import { olmoe } from "./families/olmoe.ts";
import { phi3 } from "./families/phi3.ts";
import { qwen2 } from "./families/qwen2.ts";
import { qwen2Moe } from "./families/qwen2-moe.ts";
import { qwen3 } from "./families/qwen3.ts";
import { qwen35, qwen35Moe, qwen35MoeText, qwen35Text } from "./families/qwen3-5.ts";
import { qwen3Moe } from "./families/qwen3-moe.ts";
import { qwen3Next } from "./families/qwen3-next.ts";
import { qwen3Vl, qwen3VlMoe } from "./families/qwen3-vl.ts";
import type { Family } from "./family.ts";

/** A model that comes with no config takes the first family that describes it exactly. */
export const FAMILIES: readonly Family[] = [
  llama,
  mistral,
  qwen2,
  qwen3,
  mixtral,
  qwen3Moe,
  gpt2,
  phi3,
  qwen2Moe,
  qwen3Next,
  qwen35Text,
  qwen35MoeText,
  deepseekV3,
  kimiK2,
  glm4Moe,
  gptOss,
  nemotronH,
  gemma3Text,
  olmoe,
  qwen3Vl,
  qwen3VlMoe,
  qwen35,
  qwen35Moe,
];
