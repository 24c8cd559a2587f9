import type { Format } from "../format.ts";
import { MODEL_FILE, STATES_FILE } from "./files.ts";
import { deepSpeedReader } from "./reader.ts";
import { deepSpeedRun } from "./run.ts";

/** ZeRO's files are read; Universal Checkpoints are read and written. */
export const deepSpeed = {
  name: "deepspeed",
  files: [/^zero$/, STATES_FILE],
  perNode: [MODEL_FILE],
  folder: deepSpeedReader,
  run: deepSpeedRun,
  target: {
    options: ["config", "names"],
    hasMasters: true,
    load: async () => (await import("./write.ts")).writeDeepSpeed,
  },
} as const satisfies Format;
