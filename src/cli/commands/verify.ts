import { type VerifyOptions, verify } from "../../operations/verify.ts";
import type { CommonFlags } from "../arguments.ts";
import { EXIT_FOUND, interruptSignal } from "../exit.ts";
import { describeFindings } from "../findings.ts";
import { printJson } from "../json.ts";
import { formatBytes, plural, print, printable, warn } from "../output.ts";
import { withProgress } from "../progress.ts";

export async function run(path: string, flags: CommonFlags & VerifyOptions): Promise<void> {
  const signal = interruptSignal();
  const result = await withProgress((onProgress) => verify(path, { ...flags, signal, onProgress }));
  if (!result.ok) process.exitCode = EXIT_FOUND;
  if (flags.json) {
    printJson(result);
    return;
  }
  warn(result.warnings);
  const verdict = result.ok ? "OK" : plural(result.findings.length, "finding");
  const extent = `${result.format}, ${plural(result.tensors, "tensor")}, ${formatBytes(result.checksummedBytes)} held against CRCs`;
  print(
    [
      ...describeFindings(result.findings),
      ...result.unchecked.map((what) => `not checked: ${printable(what)}`),
      `${printable(result.path)}: ${verdict}${result.format === undefined ? "" : ` (${extent})`}`,
    ].join("\n"),
  );
}
