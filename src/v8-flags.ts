// For the processes that are our own. A program that imports the library keeps V8 as it has set it.
import { setFlagsFromString } from "node:v8";

/** By default, the optimizing compiler takes a third of a short job's CPU time. These wait about 15 times as long. */
const LATER_OPTIMIZATION: Record<number, string | undefined> = {
  20: "--interrupt-budget=1000000",
  22: "--invocation-count-for-turbofan=50000",
  24: "--invocation-count-for-turbofan=50000",
};

/** By default, the heap of a large plan grows to up to four times what is live before it is collected. */
const SLOWER_GROWTH = "--heap-growing-percent=50";

/** By default, once some pieces have lasted, all later ones are born in the old generation, where garbage lingers. */
const BORN_YOUNG = "--no-allocation-site-pretenuring";

/** Only in the releases of Node that are listed, since V8 prints an error for a flag that it does not know. */
export function tuneV8(): void {
  const later = LATER_OPTIMIZATION[Number.parseInt(process.versions.node, 10)];
  if (later) setFlagsFromString(`${later} ${SLOWER_GROWTH} ${BORN_YOUNG}`);
}
