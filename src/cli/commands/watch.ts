import { type WatchedStep, type WatchOptions, watch } from "../../operations/watch.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FAILED, EXIT_FOUND, interruptSignal } from "../exit.ts";
import { formatBytes, plural, print, printable, say } from "../output.ts";
import { sayRemarks } from "./convert.ts";

export async function run(folder: string, destination: string, flags: CommonFlags & WatchOptions): Promise<void> {
  // Every step of a run draws the same remarks.
  let lastRemarks = "";
  const onStep = ({ result, ...step }: WatchedStep): void => {
    const { iteration, status, reason } = step;
    const remarks = result && JSON.stringify([result.omitted, result.warnings]);
    if (result && remarks !== lastRemarks) sayRemarks(result, flags);
    lastRemarks = remarks ?? lastRemarks;
    const written =
      result && `${flags.dryRun ? "would write" : "wrote"} ${step.destination}, ${formatBytes(result.bytes)}`;
    const line = printable(`iteration ${iteration}: ${written ?? [status, reason].filter(Boolean).join(": ")}`);
    // Stdout has only what is new, so that a script that is started again does not act twice.
    if (status === "skipped" || status === "unfinished") {
      if (reason || flags.verbose) say(line);
    } else if (flags.json) print(JSON.stringify({ ...step, bytes: result?.bytes, warnings: result?.warnings }));
    else (result ? print : say)(line);
  };
  const { steps } = await watch(folder, destination, { ...flags, signal: interruptSignal(), onStep });
  const count = (wanted: WatchedStep["status"]): number => steps.filter(({ status }) => status === wanted).length;
  if (count("skipped") > 0) say(`skipped ${plural(count("skipped"), "step")}, converted before`);
  if (count("damaged") > 0) process.exitCode = EXIT_FOUND;
  if (count("failed") > 0) process.exitCode = EXIT_FAILED;
}
