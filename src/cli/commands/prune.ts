import { type PruneOptions, prune } from "../../operations/prune.ts";
import type { CommonFlags } from "../arguments.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, table } from "../output.ts";
import { runJob } from "../progress.ts";

export async function run(folder: string, flags: CommonFlags & PruneOptions): Promise<void> {
  const result = await runJob(flags, (options) => prune(folder, options));
  if (flags.json) return printJson(result);
  const { removed, kept, bytes } = result;
  const rows = [
    ...removed.map(({ path }) => [flags.dryRun ? "would remove" : "removed", path]),
    ...kept.map(({ path, reason }) => ["kept", path, reason]),
  ];
  const total = `${plural(removed.length, "step")}, ${formatBytes(bytes)}`;
  print([...table(rows), `${flags.dryRun ? "Would remove" : "Removed"} ${total}`]);
}
