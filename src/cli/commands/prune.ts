import { type PruneOptions, prune } from "../../operations/prune.ts";
import type { CommonFlags } from "../arguments.ts";
import { interruptSignal } from "../exit.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, table } from "../output.ts";
import { withProgress } from "../progress.ts";

export async function run(folder: string, flags: CommonFlags & PruneOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => prune(folder, { ...flags, signal, onProgress }));
  if (flags.json) {
    printJson(result);
    return;
  }
  const { removed, kept, bytes } = result;
  const rows = [
    ...removed.map(({ path }) => [flags.dryRun ? "would remove" : "removed", path]),
    ...kept.map(({ path, reason }) => ["kept", path, reason]),
  ];
  print(
    [
      ...table(rows),
      `${flags.dryRun ? "Would remove" : "Removed"} ${plural(removed.length, "step")}, ${formatBytes(bytes)}`,
    ].join("\n"),
  );
}
