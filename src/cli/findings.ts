import type { Finding } from "../checks/findings.ts";
import { groupBy } from "../collections.ts";
import { formatBox } from "../tensor/box.ts";
import { printable } from "./output.ts";

/** A paragraph for each cause, with the tensors that it affects. A hint is given once. */
export function describeFindings(findings: readonly Finding[]): string[] {
  const groups = groupBy(findings, ({ kind, file, reason }) => `${kind}: ${file}: ${reason}`);
  const hints = new Set<string | undefined>([undefined]);
  const lines: string[] = [];
  for (const [heading, group] of groups) {
    lines.push(heading);
    for (const { tensor, region } of group) {
      if (tensor !== undefined) lines.push(`  ${tensor}${region?.size.length ? ` ${formatBox(region)}` : ""}`);
    }
    if (!hints.has(group[0].hint)) lines.push(`  hint: ${group[0].hint}`);
    hints.add(group[0].hint);
  }
  return lines.map(printable);
}
