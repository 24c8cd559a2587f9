import { type LatestOptions, latest } from "../../operations/latest.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FAILED, interruptSignal } from "../exit.ts";
import { printJson } from "../json.ts";
import { print, printable, say } from "../output.ts";
import { withProgress } from "../progress.ts";

export async function run(folder: string, flags: CommonFlags & LatestOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => latest(folder, { ...flags, signal, onProgress }));
  for (const { iteration, reason } of result.skipped) say(printable(`skipped iteration ${iteration}: ${reason}`));
  if (result.path === undefined) {
    say(printable(`restitch: ${folder}: no step is complete`));
    process.exitCode = EXIT_FAILED;
  }
  if (flags.json) printJson(result);
  else if (result.path !== undefined) print(result.path);
}
