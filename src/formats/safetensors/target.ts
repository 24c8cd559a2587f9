import { RestitchError } from "../../errors.ts";
import { assertDistinctNames } from "../../state/entry.ts";
import { hintOfHidden, tensorsOnly } from "../../state/tensors-only.ts";
import type { Writer } from "../writer.ts";
import { safetensorsFile } from "./write.ts";

export const writeSafetensors: Writer = async ({ entries, sideFiles, origin, notes = [] }, { report }) => {
  const tensors = tensorsOnly(entries, report, origin);
  if (tensors.length === 0)
    throw new RestitchError("invalid", "there are no tensors to write", { file: origin, hint: hintOfHidden(entries) });
  assertDistinctNames(tensors, origin);
  for (const name of sideFiles.keys()) report.omitFile(name, "the output is a single file");
  const slots = tensors.map(({ name, value }) => ({ name, tensor: value }));
  return { kind: "file", segments: safetensorsFile(slots, { format: "pt", ...Object.fromEntries(notes) }) };
};
