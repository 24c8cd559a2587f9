import prettyMs from "pretty-ms";
import { abridged, groupBy } from "../../collections.ts";
import { type ConvertOptions, type ConvertResult, convert } from "../../operations/convert.ts";
import type { CommonFlags } from "../arguments.ts";
import { fold, ranges } from "../fold.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, printable, say, table, warn } from "../output.ts";
import { runJob } from "../progress.ts";

const MAX_EXAMPLES = 3;

export async function run(sources: string[], destination: string, flags: CommonFlags & ConvertOptions): Promise<void> {
  printResult(await runJob(flags, (options) => convert(sources, destination, options)), destination, flags);
}

export function printResult(result: ConvertResult, destination: string, flags: CommonFlags & ConvertOptions): void {
  sayRemarks(result, flags);
  if (flags.resume || result.resumedFiles > 0) say(`kept ${plural(result.resumedFiles, "file")} from an earlier run`);
  const { to, files, bytes, pendingRanks } = result;
  const output = `${printable(destination)}: ${to}, ${plural(files.length, "file")}, ${formatBytes(bytes)}`;
  const rows = files.map((file) => [`  ${file.name}`, formatBytes(file.bytes)]);
  if (flags.json) printJson(result);
  else if (pendingRanks.length > 0)
    print(`Wrote this rank's share; ${printable(destination)} appears ${onceDone(pendingRanks)}`);
  else if (flags.dryRun) print([`Would write ${output}`, ...table(rows, [1])]);
  else print(`Wrote ${output} in ${prettyMs(performance.now())}`);
}

export function onceDone(ranks: readonly number[]): string {
  return ranks.length === 1 ? `once rank ${ranks[0]} has too` : `once ranks ${ranges(ranks)} have too`;
}

/** What was left out, a line for each reason, and the warnings. */
export function sayRemarks({ omitted, warnings }: ConvertResult, { verbose }: CommonFlags): void {
  for (const group of groupBy(omitted, ({ kind, reason }) => `${kind} ${reason}`).values()) {
    const names = (verbose ? group : fold(group)).map(({ name }) => name);
    const examples = abridged(names, verbose ? names.length : MAX_EXAMPLES);
    say(printable(`left out ${plural(group.length, group[0].kind)} (${group[0].reason}): ${examples}`));
  }
  warn(warnings);
}
