import { type RepairOptions, repair } from "../../operations/repair.ts";
import type { CommonFlags } from "../arguments.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, printable, warn } from "../output.ts";
import { runJob } from "../progress.ts";

export async function run(source: string, destination: string, flags: CommonFlags & RepairOptions): Promise<void> {
  const result = await runJob(flags, (options) => repair(source, destination, options));
  warn(result.warnings);
  if (flags.json) return printJson(result);
  const items = plural(result.items, "item");
  print(`Wrote ${printable(destination)}: ${items} checked and indexed, ${formatBytes(result.bytes)}`);
}
