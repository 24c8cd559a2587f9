import { readConfig } from "../models/model-files.ts";
import { findModel } from "../models/transformers/model.ts";
import { place } from "../models/transformers/names.ts";
import { patternTest } from "../models/transformers/structure.ts";
import { withoutWrappers } from "../models/weights.ts";
import type { Entry } from "../state/entry.ts";
import { isWeight, parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";

/** The weights that transformers keeps in float32 when it loads the model as `dtype`, such as a router's bias. */
export async function keptInFloat32({ entries, sideFiles }: Snapshot, dtype: string): Promise<Set<Entry>> {
  const weights = entries.filter(isWeight);
  const names = weights.map((entry) => withoutWrappers(parameterOf(entry)));
  const model = dtype.endsWith("16") ? await findModel(await readConfig(sideFiles), names) : undefined;
  if (!model) return new Set();
  const isKept = dtype === "float16" ? patternTest(model, "float32", "notFloat16") : patternTest(model, "float32");
  const { places } = place(model, names);
  return new Set(weights.filter((_, at) => isKept(places.get(names[at])?.held[0] ?? names[at])));
}
