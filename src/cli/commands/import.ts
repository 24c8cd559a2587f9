import type { ImportOptions } from "../../operations/import/options.ts";
import { importCheckpoint } from "../../operations/import.ts";
import type { CommonFlags } from "../arguments.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, say } from "../output.ts";
import { runJob } from "../progress.ts";
import { onceDone, sayRemarks } from "./convert.ts";

export async function run(source: string, flags: CommonFlags & ImportOptions): Promise<void> {
  const result = await runJob(flags, (options) => importCheckpoint(source, options));
  const { to, files, bytes, cached, pendingRanks } = result;
  sayRemarks(result, flags);
  const verb = cached ? "already imported" : flags.dryRun ? "would import" : "imported";
  if (pendingRanks.length > 0) say(`wrote this rank's share; it appears ${onceDone(pendingRanks)}`);
  else say(`${verb} as ${to}: ${plural(files.length, "file")}, ${formatBytes(bytes)}`);
  if (flags.json) printJson(result);
  else print(result.path);
}
