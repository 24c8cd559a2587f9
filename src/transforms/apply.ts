// The steps of a conversion that compute new values, loaded only when one is asked for.
import { withGivenConfig } from "../formats/peft/config.ts";
import type { ConvertOptions } from "../operations/convert.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { dequantize } from "./dequantize.ts";
import { mergeLora } from "./merge-lora.ts";

/** Both steps edit the config, so the result holds the one that `--config` gave. `source` is before selection. */
export async function transformValues(
  selected: Snapshot,
  source: Snapshot,
  options: ConvertOptions,
  report: Report,
): Promise<Snapshot> {
  let snapshot = await withGivenConfig(selected, options.config);
  if (options.dequantize) snapshot = await dequantize(snapshot, source.entries, options.dtype, report);
  return options.mergeLora ? mergeLora(snapshot, options, report) : snapshot;
}
