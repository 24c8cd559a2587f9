import type { Requirements } from "../formats/format.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Report } from "../state/report.ts";
import type { Snapshot } from "../state/snapshot.ts";

/** A square matrix loads either way round without complaint, and no file says which matrices are Linear weights. */
export function warnOfOrientation({ transposedLinear, entries }: Snapshot, to: Requirements, report: Report): void {
  if (!transposedLinear === !to.transposedLinear) return;
  if (!entries.some((entry) => isTensorEntry(entry) && entry.value.shape.length === 2)) return;
  report.warn("nothing was transposed: Linear weights are [in, out] in Paddle and [out, in] in torch. See --rules");
}
