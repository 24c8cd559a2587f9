// DeepSpeed calls a step's folder name a tag. It is free text, and by default `global_step100`.
import { RestitchError } from "../../errors.ts";
import { type RunLayout, stepsNamed } from "../run-folder.ts";
import { LATEST, LATEST_UNIVERSAL } from "./files.ts";

export const deepSpeedRun: RunLayout = {
  steps: stepsNamed(/^global_step(\d+)$/),
  tracker: {
    names: [LATEST, LATEST_UNIVERSAL],
    async read(file) {
      const tag = (await file.readText()).trim();
      const digits = /^(?:global_step_?|iter_|step[-_]|checkpoint-)(\d+)(?:_universal)?$/.exec(tag)?.[1];
      if (digits !== undefined) return Number(digits);
      const reason = `it holds ${JSON.stringify(tag.slice(0, 40))}, which is no numbered step`;
      throw new RestitchError("unsupported", reason, { file: file.path });
    },
  },
};
