import { type LatestOptions, latest } from "../../operations/latest.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FAILED, errorJson } from "../exit.ts";
import { printJson } from "../json.ts";
import { print, printable, say } from "../output.ts";
import { runJob } from "../progress.ts";

export async function run(folder: string, flags: CommonFlags & LatestOptions): Promise<void> {
  const result = await runJob(flags, (options) => latest(folder, options));
  for (const { iteration, reason } of result.skipped) say(printable(`skipped iteration ${iteration}: ${reason}`));
  if (result.path === undefined) {
    const message = `${folder}: no step is complete`;
    say(printable(`restitch: ${message}`));
    if (flags.json) printJson({ ...result, ...errorJson("damaged", message, { file: folder }) });
    process.exitCode = EXIT_FAILED;
  } else if (flags.json) printJson(result);
  else print(result.path);
}
