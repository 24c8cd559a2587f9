import { type LatestOptions, latest } from "../../operations/latest.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FAILED, errorJson, interruptSignal } from "../exit.ts";
import { printJson } from "../json.ts";
import { print, printable, say } from "../output.ts";
import { withProgress } from "../progress.ts";

export async function run(folder: string, flags: CommonFlags & LatestOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => latest(folder, { ...flags, signal, onProgress }));
  for (const { iteration, reason } of result.skipped) say(printable(`skipped iteration ${iteration}: ${reason}`));
  if (result.path === undefined) {
    const message = `${folder}: no step is complete`;
    say(printable(`restitch: ${message}`));
    if (flags.json) printJson({ ...result, ...errorJson("damaged", message, { file: folder }) });
    process.exitCode = EXIT_FAILED;
  } else if (flags.json) printJson(result);
  else print(result.path);
}
