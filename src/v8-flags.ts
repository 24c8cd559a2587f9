// For the processes that are our own. A program that imports the library keeps V8 as it has set it.
import { setFlagsFromString } from "node:v8";

/** By Node's major version, since V8 prints an error for a flag that it does not know. Each is about 15 times the default. */
const LATER_OPTIMIZATION: Record<number, string | undefined> = {
  20: "--interrupt-budget=1000000",
  22: "--invocation-count-for-turbofan=50000",
  24: "--invocation-count-for-turbofan=50000",
};

/** By default, V8's optimizing compiler takes a third of a short job's CPU time, for code that has hardly any work left. */
export function optimizeLater(): void {
  const flag = LATER_OPTIMIZATION[Number.parseInt(process.versions.node, 10)];
  if (flag) setFlagsFromString(flag);
}
