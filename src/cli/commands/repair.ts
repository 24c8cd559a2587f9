import { type RepairOptions, repair } from "../../operations/repair.ts";
import type { CommonFlags } from "../arguments.ts";
import { interruptSignal } from "../exit.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, printable, warn } from "../output.ts";
import { withProgress } from "../progress.ts";

export async function run(source: string, destination: string, flags: CommonFlags & RepairOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => repair(source, destination, { ...flags, signal, onProgress }));
  warn(result.warnings);
  if (flags.json) printJson(result);
  else
    print(
      `Wrote ${printable(destination)}: ${plural(result.items, "item")} checked and indexed, ${formatBytes(result.bytes)}`,
    );
}
