import type { Difference, GreatestDifference } from "../../operations/diff/difference.ts";
import { type DiffOptions, diff } from "../../operations/diff.ts";
import { withoutSecrets } from "../../secrets.ts";
import { formatShape } from "../../tensor/box.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FOUND } from "../exit.ts";
import { describeFindings } from "../findings.ts";
import { printJson } from "../json.ts";
import { plural, print, printable, table, warn } from "../output.ts";
import { runJob } from "../progress.ts";

/** Of each list, unless `--verbose` asks for all. */
const MAX_LINES = 200;

function greatest(measure: string, { value, at }: GreatestDifference): string {
  return `${measure} ${Number.isFinite(value) ? Number(value.toPrecision(4)) : "inf"}${at.length > 0 ? ` at ${formatShape(at)}` : ""}`;
}

function row(difference: Difference): string[] {
  const { name, kind } = difference;
  if (kind !== "values") return [kind, name, `${difference.a} vs ${difference.b}`];
  const { count, total, absolute, relative } = difference;
  const peaks = `${greatest("max abs", absolute)}, ${greatest("max rel", relative)}`;
  return [kind, name, `${count} of ${total} differ; ${peaks}`];
}

export async function run(a: string, b: string, include: string[], flags: CommonFlags & DiffOptions): Promise<void> {
  const result = await runJob(flags, (options) => diff(a, b, { ...options, include }));
  if (!result.equal) process.exitCode = EXIT_FOUND;
  if (flags.json) return printJson(result);
  warn(result.warnings);
  const { differences, onlyInA, onlyInB, findings, compared } = result;
  const lists = [
    differences.map(row),
    onlyInA.map((name) => ["only in A", name]),
    onlyInB.map((name) => ["only in B", name]),
  ];
  const rows = lists.flatMap((list) =>
    flags.verbose || list.length <= MAX_LINES
      ? list
      : [...list.slice(0, MAX_LINES), ["...", `and ${list.length - MAX_LINES} more, which --verbose lists`]],
  );
  const counts = [
    differences.length > 0 && plural(differences.length, "difference"),
    onlyInA.length > 0 && `${onlyInA.length} only in A (${withoutSecrets(a)})`,
    onlyInB.length > 0 && `${onlyInB.length} only in B (${withoutSecrets(b)})`,
    findings.length > 0 && `${plural(findings.length, "finding")} of damage`,
  ].filter(Boolean);
  const equal = flags.atol || flags.rtol ? "Equal within the tolerance" : "Equal";
  const verdict = `${result.equal ? equal : counts.join(", ")}; ${plural(compared, "name")} compared`;
  print([...table(rows), ...describeFindings(findings), printable(verdict)]);
}
