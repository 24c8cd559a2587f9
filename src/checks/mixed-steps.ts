// A save over an old step that only some ranks finished passes every checksum. It shows only in that the ranks
// disagree on how far training had come.

import { examples, getOrInsert } from "../collections.ts";
import { itemsOf, numberOf, type PyValue } from "../encodings/pickle/values.ts";
import { isDcpDataFile, rankFilesOf } from "../formats/dcp/read.ts";
import { mixedSteps } from "../formats/mixed-steps.ts";
import type { StoredView, Subject } from "./check.ts";
import { findCopiedFiles } from "./copied-files.ts";
import { isRankFile, usedFiles } from "./files.ts";
import type { Findings } from "./findings.ts";
import { type Count, readCounts, splitOfCounts } from "./step-counts.ts";

/** What every rank's file records about how far training had come. */
const STEP_KEY = /^(iteration|global_steps?|lr_scheduler\.last_epoch)$/;
/** The clocks of different nodes may be this far apart. */
const LATE_MS = 5000;

/** Files whose names differ only in their numbers are those of different ranks, which must be at one step. */
function checkRankSteps(files: readonly StoredView[], findings: Findings): void {
  const first = new Map<string, { file: string; value: unknown }>();
  for (const { origin: file, entries } of files) {
    for (const { name, value } of isRankFile(file) ? entries : []) {
      if (!STEP_KEY.test(name) || typeof value !== "number") continue;
      const key = `${file.replace(/\d+/g, "#")}\0${name}`;
      const other = getOrInsert(first, key, () => ({ file, value }));
      if (other.value === value) continue;
      const evidence = `it is ${value} here, and ${other.value} in ${other.file}`;
      findings.addError("mixed-steps", mixedSteps(evidence, { file, tensor: name }));
      break;
    }
  }
}

/**
 * A scheduler that steps by epochs has another count than the optimizer, and a rate that was set by hand is not the
 * scheduler's. Only the two together show that they were saved at different steps.
 */
function outOfStepWithScheduler(counts: readonly Count[], views: readonly StoredView[]): string | undefined {
  const recorded = (key: string): PyValue[] =>
    views.flatMap(({ entries }) => entries.filter(({ name }) => name === key).map(({ value }) => value));
  const [rate] = recorded("optimizer.param_groups.0.lr").map(numberOf);
  const [scheduled] = recorded("lr_scheduler._last_lr").map((rates) => numberOf(itemsOf(rates)?.[0]));
  const steps = [...recorded("lr_scheduler.last_epoch"), ...recorded("iteration")];
  if (rate === undefined || scheduled === undefined || rate === scheduled || steps.length === 0) return undefined;
  if (counts.length === 0 || counts.some(({ value }) => steps.includes(value))) return undefined;
  return `the optimizer is at step ${counts[0].value} with lr ${rate}, and its scheduler at ${steps[0]} with lr ${scheduled}`;
}

export async function checkMixedSteps(subject: Subject, findings: Findings): Promise<void> {
  const { snapshot, place, views, reading } = subject;
  checkRankSteps(views, findings);
  const files = [...usedFiles(snapshot)];
  if (files.length < 2) return;
  const counts = await readCounts(snapshot.entries, reading);
  const values = [...new Set(counts.map(({ value }) => String(value)))];
  const split = values.length > 1 ? await splitOfCounts(counts, snapshot, place) : undefined;
  const evidence = split?.evidence ?? outOfStepWithScheduler(counts, [snapshot, ...views]);
  if (evidence) {
    const { file, name } = split?.odd ?? counts[0];
    return findings.addError("mixed-steps", mixedSteps(evidence, { file: file.name, tensor: name }));
  }
  await findCopiedFiles(snapshot, place, findings);
  if (values.length > 1) {
    findings.warnings.add(
      `parameters have different step counts (${examples(values)}), which is sound if some were frozen, unused or under another optimizer`,
    );
  }
  const counted = new Set(counts.map(({ file }) => rankFilesOf(file.name)));
  const ranks = new Set(files.filter(isDcpDataFile).map(rankFilesOf));
  const silent = [...ranks].filter((rank) => !counted.has(rank)).map((rank) => rank.replace(/.*\//, ""));
  if (ranks.size > 1 && silent.length > 0)
    findings.unchecked.add(
      `no step count lies in ${examples(silent.sort())}, so a later save over those could go unnoticed`,
    );
}

/** A save writes its index last. Copying sets new times too, so this proves nothing. */
export async function noteLateFiles({ snapshot, place }: Subject, findings: Findings): Promise<void> {
  const index = snapshot.evidence?.index;
  if (index === undefined) return;
  const listing = await place.list();
  const indexTime = listing.get(index)?.modified;
  if (indexTime === undefined) {
    findings.unchecked.add("the storage gives no file times, so data files from another save may go unnoticed");
    return;
  }
  const data = [...listing].filter(([name]) => isDcpDataFile(name));
  const late = data.filter(([, { modified = 0 }]) => modified > indexTime + LATE_MS).map(([name]) => name);
  if (late.length === 0 || late.length === data.length) return;
  findings.warnings.add(
    `some data files are newer than the index (${examples(late)}): unless it was copied, a later save wrote over them`,
  );
}
