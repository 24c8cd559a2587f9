import type { PyValue } from "../../encodings/pickle/values.ts";
import { nest } from "../../state/tree.ts";
import type { Writer } from "../writer.ts";
import { torchArchive } from "./write.ts";

export const writeTorch: Writer = async ({ entries, tree, sideFiles }, { report }) => {
  for (const name of sideFiles.keys()) report.omitFile(name, "the output is a single file");
  const names = new Map<PyValue, string>(entries.map(({ name, value }) => [value, name]));
  return {
    kind: "file",
    segments: torchArchive(nest(entries, tree), (tensor) => names.get(tensor) ?? "a tensor in an object"),
  };
};
