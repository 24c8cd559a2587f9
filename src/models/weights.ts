import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import { type Entry, isTensorEntry, nameOf, type TensorEntry } from "../state/entry.ts";
import { Report } from "../state/report.ts";
import { isWeight, parameterOf, reasonNotWeight } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { assertNotForeign, hintOfHidden } from "../state/tensors-only.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** What DDP, torch.compile, FSDP, activation checkpointing and Lightning put into names. Inside a layer, `module` is the model's own. */
const WRAPPERS =
  /(?<=^|\.)((?<!\.\d+\..*)module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\./g;

/** Entries by their names in the model. Each keeps its name in the source, for messages. */
export type Weights = Map<string, TensorEntry>;

export function withoutWrappers(name: string): string {
  // The pattern looks behind at every character, and few names have a wrapper.
  return /mod(ule)?\./.test(name) ? name.replace(WRAPPERS, "") : name;
}

/** The model's weights, under the names that the model itself gives them. `report` takes all else as left out. */
export function modelWeights({ entries, origin, naming }: Snapshot, report = new Report()): Weights {
  for (const entry of entries) if (entry.role?.kind !== "optimizer") assertNotForeign(entry, origin);
  const found = report.keep(entries, (entry) => !isWeight(entry) && reasonNotWeight(entry)).filter(isTensorEntry);
  if (found.length === 0)
    throw new RestitchError("invalid", "it holds no model weights", { file: origin, hint: hintOfHidden(entries) });
  const containers = [...new Set(found.map((entry) => entry.name.slice(0, -parameterOf(entry).length || undefined)))];
  if (containers.length > 1) {
    const reason = `it holds several sets of weights: ${containers.slice(0, 8).join("*, ")}*`;
    const hint = `Choose one, as in ${option("include")} '${containers.find(Boolean)}*'`;
    throw new RestitchError("invalid", reason, { file: origin, hint });
  }

  // A flat file has no nesting to show its container, but a model's own names never begin `model.model.`.
  const names = found.map((entry) => withoutWrappers(parameterOf(entry)));
  const isDoubled =
    naming !== "hf" &&
    names.every((name) => name.startsWith("model.")) &&
    names.some((name) => /^model\.(model|transformer|lm_head)\./.test(name));
  const weights: Weights = new Map();
  for (const [index, entry] of found.entries()) {
    const name = isDoubled ? names[index].slice("model.".length) : names[index];
    const other = weights.get(name);
    if (other) {
      const reason = `it and ${JSON.stringify(other.name)} are both ${name} once wrappers are removed`;
      const hint = `Leave one out with ${option("exclude")}`;
      throw new RestitchError("invalid", reason, { file: origin, tensor: entry.name, hint });
    }
    weights.set(name, entry);
  }
  if (isDoubled) report.warn('every name began with a second container, "model.", which was removed');
  return weights;
}

/** An entry for a weight that lies in the same container as `sample`. */
export function weightBeside(sample: Entry, parameter: string, value: Tensor): TensorEntry {
  const prefix = sample.name.slice(0, -parameterOf(sample).length);
  const container = sample.path.slice(0, -1);
  const path = `${nameOf(container)}.` === prefix ? [...container, parameter] : [prefix + parameter];
  return { name: prefix + parameter, path, value, role: { kind: "weight", parameter } };
}
