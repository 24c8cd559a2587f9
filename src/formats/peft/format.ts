import type { Format } from "../format.ts";

/** A LoRA adapter alone. It is read as a Hugging Face folder. */
export const peft = {
  name: "peft",
  target: {
    options: ["config"],
    weightsOnly: () => true,
    needsTrained: true,
    load: async () => (await import("./write.ts")).writePeft,
  },
} as const satisfies Format;
