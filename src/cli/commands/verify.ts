import { type VerifyOptions, verify } from "../../operations/verify.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FOUND } from "../exit.ts";
import { describeFindings } from "../findings.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, printable, warn } from "../output.ts";
import { runJob } from "../progress.ts";

export async function run(path: string, flags: CommonFlags & VerifyOptions): Promise<void> {
  const result = await runJob(flags, (options) => verify(path, options));
  if (!result.ok) process.exitCode = EXIT_FOUND;
  if (flags.json) return printJson(result);
  warn(result.warnings);
  const verdict = result.ok ? "OK" : plural(result.findings.length, "finding");
  const extent = `${result.format}, ${plural(result.tensors, "tensor")}, ${formatBytes(result.checksummedBytes)} held against CRCs`;
  print([
    ...describeFindings(result.findings),
    ...result.unchecked.map((what) => `not checked: ${printable(what)}`),
    `${printable(result.path)}: ${verdict}${result.format === undefined ? "" : ` (${extent})`}`,
  ]);
}
