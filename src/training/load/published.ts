// Offers a published model's weights under the names that the job's model has.
import { groupBy } from "../../collections.ts";
import { readConfig } from "../../models/model-files.ts";
import { isQuantized } from "../../models/quantized.ts";
import { restoreTies } from "../../models/ties.ts";
import { findModel } from "../../models/transformers/model.ts";
import { obstacleTo, place, weightsIn } from "../../models/transformers/names.ts";
import { modelWeights } from "../../models/weights.ts";
import type { Entry } from "../../state/entry.ts";
import { Report } from "../../state/report.ts";
import type { Snapshot } from "../../state/snapshot.ts";

export interface Offered extends Entry {
  /** The names of all the stored entries in it, if it may be made of several, as fused experts are. */
  readonly parts?: readonly string[];
}

/** As they are stored or as transformers holds them, whichever has more of the names `asked`. Ties are restored. */
export async function weightsFor(snapshot: Snapshot, asked: readonly string[]): Promise<Map<string, Offered>> {
  const report = new Report();
  const [stored, config] = [modelWeights(snapshot, report), await readConfig(snapshot.sideFiles)];
  const lacking = (weights: Map<string, Entry>): number => asked.filter((name) => !weights.has(name)).length;
  const model = lacking(stored) > 0 ? await findModel(config, [...stored.keys()]) : undefined;
  const asStored = restoreTies(stored, config, report, model);
  if (!model || lacking(asStored) === 0 || isQuantized(stored) || obstacleTo(model)) return asStored;

  const held = restoreTies(weightsIn("transformers", model, stored), config, report, model);
  if (lacking(held) >= lacking(asStored)) return asStored;
  const sources = groupBy(place(model, stored.keys()).places, ([, placement]) => placement.held[0]);
  return new Map(
    Array.from(held, ([name, entry]) => {
      const parts = sources.get(name)?.map(([part]) => (stored.get(part) as Entry).name);
      return [name, { ...entry, parts }];
    }),
  );
}
