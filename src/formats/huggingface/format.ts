import type { Format } from "../format.ts";
import { ENTRY_POINTS, huggingFaceReader } from "./reader.ts";

export const huggingFace = {
  name: "hf",
  files: [/\.(safetensors|index\.json)$/, /^(diffusion_)?pytorch_model.*\.bin$/],
  indexes: ENTRY_POINTS,
  perNode: ["trainer_state.json", "training_args.bin"],
  folder: huggingFaceReader,
  target: {
    options: ["config", "maxShardSize", "quantize"],
    naming: "hf",
    weightsOnly: () => true,
    load: async () => (await import("./write.ts")).writeHuggingFace,
  },
} as const satisfies Format;
