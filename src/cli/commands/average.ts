import { type AverageOptions, average } from "../../operations/average.ts";
import type { CommonFlags } from "../arguments.ts";
import { interruptSignal } from "../exit.ts";
import { plural, printable, say } from "../output.ts";
import { withProgress } from "../progress.ts";
import { printResult } from "./convert.ts";

export async function run(sources: string[], destination: string, flags: CommonFlags & AverageOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => average(sources, destination, { ...flags, signal, onProgress }));
  say(printable(`the average of ${plural(result.sources.length, "checkpoint")}: ${result.sources.join(", ")}`));
  printResult(result, destination, flags);
}
