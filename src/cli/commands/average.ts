import { type AverageOptions, average } from "../../operations/average.ts";
import type { CommonFlags } from "../arguments.ts";
import { plural, printable, say } from "../output.ts";
import { runJob } from "../progress.ts";
import { printResult } from "./convert.ts";

export async function run(sources: string[], destination: string, flags: CommonFlags & AverageOptions): Promise<void> {
  const result = await runJob(flags, (options) => average(sources, destination, options));
  say(printable(`the average of ${plural(result.sources.length, "checkpoint")}: ${result.sources.join(", ")}`));
  printResult(result, destination, flags);
}
