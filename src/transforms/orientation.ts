import type { Requirements } from "../formats/format.ts";
import { option } from "../option-names.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";

/** A square matrix loads either way round without complaint, and no file says which matrices are Linear weights. */
export function checkOrientation(snapshot: Snapshot, to: Requirements, report: Report): void {
  const { transposedLinear, entries, origin } = snapshot;
  if (!transposedLinear === !to.transposedLinear) return;
  if (!entries.some((entry) => isTensorEntry(entry) && entry.value.shape.length === 2)) return;
  const reason = "Linear weights are [in, out] in Paddle and Flax, and [out, in] in torch, and nothing transposes them";
  const hint = `Name them in ${option("rules")}`;
  if (to.isPlainFile) report.warn(`${reason}. ${hint}`);
  else report.refuseUnlessAllowed("untransposed", reason, { file: origin, hint });
}
