// Chooses and opens the checkpoints to average.

import { isDeepStrictEqual } from "node:util";
import { refuseDamage } from "../../checks/judge.ts";
import { assertPositiveIntegers, RestitchError } from "../../errors.ts";
import { TARGETS } from "../../formats/registry.ts";
import { ADAPTER_CONFIG_FILE, CONFIG_FILE, isModuleWeights, readConfig } from "../../models/model-files.ts";
import { dropTies } from "../../models/ties.ts";
import { modelWeights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import { openCheckpoint } from "../../runs/choose-step.ts";
import { examineStep, type StepSource, sourceOfStep, trackedStep } from "../../runs/states.ts";
import { openRun } from "../../runs/steps.ts";
import { checksOf, type ValueCheck } from "../../state/checks.ts";
import { isTensorEntry, weightAt } from "../../state/entry.ts";
import { Report } from "../../state/report.ts";
import { readAll } from "../../storage/bytes.ts";
import { readJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { applyTransforms } from "../../transforms/apply.ts";
import type { Term } from "../../transforms/average.ts";
import { assertAllRanks } from "../../transforms/rank-count.ts";
import { select } from "../../transforms/select.ts";
import type { ConvertOptions } from "../convert.ts";

/** Oldest first. An unfinished step is passed over, but no older step silently stands in for a damaged one. */
export async function lastSteps(
  place: Place,
  last: number,
  { iteration: asked, signal }: ConvertOptions,
  report: Report,
): Promise<StepSource[]> {
  assertPositiveIntegers({ last });
  const run = await openRun(place);
  const tracked = await trackedStep(run);
  const end = asked ?? tracked;
  if (end !== undefined && !run.steps.has(end))
    throw new RestitchError("not-found", `it has no iteration ${end}`, { file: place.path });
  const iterations = [...run.steps.keys()];
  const candidates = end === undefined ? iterations : iterations.slice(0, iterations.indexOf(end) + 1);
  const found: StepSource[] = [];
  for (const iteration of candidates.reverse()) {
    if (found.length === last || iteration === "release") break;
    const { step, fault } = await examineStep(run, iteration, tracked, { signal });
    if (!fault) found.unshift(await sourceOfStep(run, iteration));
    else if (step.state !== "unfinished" || iteration === end) throw fault;
    else report.warn(`iteration ${iteration} was passed over, since it is unfinished: ${fault.reason}`);
  }
  if (found.length === last) return found;
  throw new RestitchError("invalid", `${last} complete steps were asked for, and it has ${found.length}`, {
    file: place.path,
  });
}

/** Opens a source and checks it as `convert` would. `checks` are those that need values, and have yet to run. */
export async function openTerm(
  { place, iteration }: StepSource,
  { include, exclude, check = true, sourceRanks, signal, memory, threads }: ConvertOptions,
  report: Report,
): Promise<Term & { checks: ValueCheck[] }> {
  const snapshot = await openCheckpoint(place, { iteration, check, weightsOnly: true });
  const file = snapshot.origin;
  for (const loss of snapshot.losses ?? []) report.refuseUnlessAllowed("misfit", loss, { file });
  const selected = select(snapshot, { include, exclude, weightsOnly: true }, new Report(report.allowed));
  const weights = selected.entries.filter(isTensorEntry);
  if (weights.length === 0) throw new RestitchError("invalid", "it holds no model weights", { file });
  await assertAllRanks(snapshot, selected, sourceRanks);
  const warnings = check ? await refuseDamage(snapshot, weights, place.storage, { signal, memory, threads }) : [];
  for (const warning of [...(snapshot.warnings ?? []), ...warnings]) report.warn(warning);
  return { snapshot, weights, checks: checksOf(snapshot.checks, weights) };
}

/** Each source as `convert` would publish it. One with no config goes by another's. */
export async function published(
  terms: readonly Term[],
  misfit: RestitchError,
  { include, exclude, config, allow, signal, memory, threads }: ConvertOptions,
  lastReport: Report,
): Promise<Term[]> {
  const shared = terms.flatMap(({ snapshot }) => snapshot.sideFiles.get(CONFIG_FILE) ?? []).at(-1);
  const results: Term[] = [];
  for (const term of terms) {
    const report = term === terms.at(-1) ? lastReport : new Report(allow);
    const reading = { signal, memory, threads, origin: term.snapshot.origin };
    const sideFiles = new Map(term.snapshot.sideFiles);
    if (shared && !sideFiles.has(CONFIG_FILE)) sideFiles.set(CONFIG_FILE, shared);
    const context = { options: { include, exclude, config, weightsOnly: true }, report, reading };
    const model = await applyTransforms({ ...term.snapshot, sideFiles }, TARGETS.hf, context).catch((error) => {
      const isOneFormat = terms.every(({ snapshot }) => snapshot.format === term.snapshot.format);
      throw isOneFormat && error instanceof RestitchError && error.code !== "io" ? misfit : error;
    });
    const untied = await dropTies(modelWeights(model, report), await readConfig(model.sideFiles), report, reading);
    const weights = Array.from(untied, ([name, { value }]) => weightAt(name, value));
    const { format, origin, iteration } = model;
    const snapshot = { format, origin, iteration, naming: "hf" as const, entries: weights, sideFiles: model.sideFiles };
    results.push({ snapshot, weights });
  }
  return results;
}

/** Adapters' factors are on one scale only if these settings agree. Each has its default. */
const LORA_SCALING = { lora_alpha: 8, use_rslora: false, alpha_pattern: {} };

export async function assertScaledAlike(terms: readonly Term[], report: Report): Promise<void> {
  const files = terms.flatMap(({ snapshot }) => snapshot.sideFiles.get(ADAPTER_CONFIG_FILE) ?? []);
  if (files.length < 2) return;
  const configs = await Promise.all(files.map(readJsonObject));
  for (const [key, fallback] of Object.entries(LORA_SCALING)) {
    const values = configs.map((config) => config[key] ?? fallback);
    const other = values.findIndex((value) => !isDeepStrictEqual(value, values[0]));
    if (other < 0) continue;
    throw new RestitchError("invalid", `its ${key} is not that of ${files[0].name}`, {
      file: files[other].name,
      hint: `Convert each with ${option("mergeLora")}, and average the merged models`,
    });
  }
  report.warn("each tensor of the adapters was averaged apart: for the mean of the models, merge each first");
}

/** The weights of a sentence-transformers module are a side file, which is copied from the last source. */
export async function assertSameModules(terms: readonly Term[], report: Report): Promise<void> {
  const sources = terms.map(({ snapshot }) => snapshot.sideFiles);
  for (const [name, last] of [...sources[sources.length - 1]].filter(([name]) => isModuleWeights(name))) {
    const content = await readAll(last);
    for (const other of sources.slice(0, -1).map((files) => files.get(name))) {
      if (other && content.equals(await readAll(other))) continue;
      const reason = `${name} differs between the sources and is not averaged, so the output has the last source's`;
      report.refuseUnlessAllowed("misfit", reason, { file: last.name });
    }
  }
}
