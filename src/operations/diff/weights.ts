import { isSlot } from "../../engine/plan.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { TARGETS } from "../../formats/registry.ts";
import { CONFIG_FILE } from "../../models/model-files.ts";
import { modelWeights } from "../../models/weights.ts";
import { type Entry, entryAt } from "../../state/entry.ts";
import { Report } from "../../state/report.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { applyTransforms } from "../../transforms/apply.ts";

/** Both sides' weights as they would be published; or, for two trainers' models with no published form, as they are. */
export async function comparableWeights([a, b]: readonly Snapshot[], reading: ReadOptions): Promise<Entry[][]> {
  try {
    return [await publishedWeights(a, b, reading), await publishedWeights(b, a, reading)];
  } catch (error) {
    const isRefusal = error instanceof RestitchError && (error.code === "unsupported" || error.code === "invalid");
    if (!isRefusal) throw error;
    const sides = [a, b].map((snapshot) => modelWeights(snapshot));
    if (![...sides[0].keys()].some((name) => sides[1].has(name))) throw error;
    return sides.map((weights) => Array.from(weights, ([name, { value }]) => entryAt([name], value)));
  }
}

/** The tensors that `convert --to hf` would write. A side with no config goes by the other's. */
async function publishedWeights(source: Snapshot, other: Snapshot, options: ReadOptions): Promise<Entry[]> {
  const config = source.sideFiles.get(CONFIG_FILE) ?? other.sideFiles.get(CONFIG_FILE);
  const snapshot = { ...source, sideFiles: new Map(config && [[CONFIG_FILE, config]]) };
  const context = { options: {}, report: new Report(["misfit"]), reading: { ...options, origin: source.origin } };
  const write = await TARGETS.hf.load("");
  const published = await applyTransforms(snapshot, TARGETS.hf, context);
  const output = await errorsAbout({ file: source.origin }, () => write(published, context));
  const files = "files" in output ? output.files.filter(({ name }) => name.endsWith(".safetensors")) : [];
  return files
    .flatMap(({ segments }) => [...segments].filter(isSlot))
    .map(({ name, tensor }) => entryAt([name], tensor));
}
