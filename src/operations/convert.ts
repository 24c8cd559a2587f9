import { refuseDamage } from "../checks/judge.ts";
import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { type Plan, planFiles } from "../engine/plan.ts";
import type { ReadOptions } from "../engine/read.ts";
import { errorsAbout, RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { openSnapshot } from "../formats/open.ts";
import { type OutputFormat, TARGETS } from "../formats/registry.ts";
import type { Output } from "../formats/writer.ts";
import { option } from "../option-names.ts";
import { chooseStep, openCheckpoint } from "../runs/choose-step.ts";
import type { AllowKind } from "../state/allow.ts";
import { assertChecksPass, checksOf, type ValueCheck } from "../state/checks.ts";
import type { Entry } from "../state/entry.ts";
import { type Omission, Report } from "../state/report.ts";
import { isWeight } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { locate } from "../storage/locate.ts";
import { Place } from "../storage/place.ts";
import type { StagedFile } from "../storage/staging/staging.ts";
import { applyTransforms, type TransformOptions } from "../transforms/apply.ts";
import { assertAccountedFor } from "./account.ts";
import { type Addition, type CommitOptions, type Committed, commitPlan, ranksOf } from "./commit.ts";

/** Options of {@link convert}. */
export interface ConvertOptions extends TransformOptions, CommitOptions, Resources {
  /** The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it. */
  to?: OutputFormat;
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Lossy outputs to accept, each of which is otherwise refused. */
  allow?: readonly AllowKind[];
  /** Stops the conversion, and leaves the destination as it was. */
  signal?: AbortSignal;
  /** Called as bytes are written. */
  onProgress?: (progress: Progress) => void;
}

/** What {@link convert} wrote, or in a dry run would write. */
export interface ConvertResult {
  /** The source's format. */
  readonly from: string;
  /** The output's format. */
  readonly to: OutputFormat;
  /** The files, by their path inside the destination; a destination that is one file has its own name. */
  readonly files: readonly { readonly name: string; readonly bytes: number }[];
  /** The size of all the files together. */
  readonly bytes: number;
  /** Everything in the source that the output does not hold, each with the reason. */
  readonly omitted: readonly Omission[];
  /** What else the user should know. */
  readonly warnings: readonly string[];
  /** How many of its files an earlier run had finished. */
  readonly resumedFiles: number;
  /** In a distributed conversion, the ranks that had not finished when this one did. The output waits for them. */
  readonly pendingRanks: readonly number[];
}

/** Vocabulary padding and alignment gaps should not spare an item its check, so reading most of one is enough. */
const CHECK_SHARE = 0.5;

/**
 * Converts a checkpoint to another format or layout, in fixed memory. The source is never changed, and the
 * destination appears complete or not at all. `source` may list several folders that hold one checkpoint between them,
 * as when each node saved to its own disk.
 *
 * @example
 * ```ts
 * await convert("runs/llama", "out/hf", { to: "hf", dtype: "bfloat16" });
 * ```
 */
export async function convert(
  source: string | readonly string[],
  destination: string,
  options: ConvertOptions = {},
): Promise<ConvertResult> {
  return convertPlaces(await locateSource(source), await locate(destination), options);
}

export async function convertPlaces(
  source: Place,
  destination: Place,
  options: ConvertOptions,
): Promise<ConvertResult> {
  const conversion = await planConversion(source, destination, options);
  return resultOf(conversion, await carryOut(conversion, destination, options));
}

/** A conversion that has been worked out, and of which nothing is written yet. */
export interface Conversion {
  readonly from: string;
  readonly to: OutputFormat;
  readonly output: Output;
  readonly plan: Plan;
  readonly report: Report;
  /** Those that need values, and so are left until the plan is carried out. */
  readonly checks: readonly ValueCheck[];
  readonly sources: readonly Place[];
  readonly reading: ReadOptions;
}

/** Of `destination`, only the name matters here. `derived` is written in place of `source`, which is known to be sound. */
export async function planConversion(
  source: Place,
  destination: Place,
  options: ConvertOptions,
  derived?: Snapshot,
): Promise<Conversion> {
  const { iteration, check = true, signal, memory, threads } = options;
  signal?.throwIfAborted();
  const to = chooseFormat(destination, options);
  const target = TARGETS[to];
  const worldSize = ranksOf(options)?.worldSize ?? 1;
  const weightsOnly = options.weightsOnly || Boolean(options.mergeLora) || target.weightsOnly?.(options);
  const needsTrained = target.needsTrained && !options.weightsOnly;
  const [opened, write] = await Promise.all([
    derived ?? openCheckpoint(source, { iteration, check, weightsOnly, needsTrained }),
    target.load(destination.name),
  ]);
  const { origin } = opened;

  const report = new Report(options.allow);
  for (const warning of opened.warnings ?? []) report.warn(warning);
  if (!target.keepsNotes && [...(opened.notes?.keys() ?? [])].some((key) => key !== "format")) {
    report.omitted.push({ name: "__metadata__", kind: "object", reason: "only a single safetensors file keeps it" });
  }
  const checkShare = check ? CHECK_SHARE : Number.POSITIVE_INFINITY;
  const onOverflow = (tensor: string | undefined): void =>
    report.warn(`${JSON.stringify(tensor)}: values too large for its dtype became infinity`);
  const reading = { signal, memory, threads, origin, checkShare, allow: options.allow, onOverflow };
  let checks: readonly ValueCheck[] = [];
  const checkSelected = async (selected: readonly Entry[]): Promise<void> => {
    checks = checksOf(opened.checks, selected);
    await assertChecksPass(checks.filter(({ equal }) => !equal));
    if (!check || derived) return;
    const wanted = weightsOnly ? selected.filter(isWeight) : selected;
    for (const warning of await refuseDamage(opened, wanted, source.storage, reading)) report.warn(warning);
  };
  const openOther: typeof openSnapshot = async (place, asked) => {
    const step = await chooseStep(place);
    for (const warning of step.warnings) report.warn(`${place.path}: ${warning}`);
    return openSnapshot(place, { ...asked, iteration: step.iteration });
  };
  const snapshot = await applyTransforms(opened, target, { options, report, reading, checkSelected, openOther });
  const output = await errorsAbout({ file: origin }, () => write(snapshot, { options, report, reading }));
  const files = output.kind === "file" ? [{ name: destination.name, segments: output.segments }] : output.files;
  const plan = planFiles(files, origin);
  assertAccountedFor(snapshot, plan, report);
  if (plan.length < worldSize) {
    report.warn(`ranks write whole files, and this output has ${plan.length} for ${worldSize} ranks`);
  }
  const others = await Promise.all(
    [options.mergeLora, options.fillFrom].flatMap((it) => (typeof it === "string" ? locate(it) : [])),
  );
  const sources = [...others, source, new Place(source.storage, origin)];
  return { from: opened.format, to, output, plan, report, checks, sources, reading };
}

export async function carryOut(
  { output, plan, report, checks, sources, reading }: Conversion,
  destination: Place,
  options: ConvertOptions & { addition?: Addition },
): Promise<Committed> {
  // Each check falls to one rank, and nothing is committed until every rank has finished.
  const { rank = 0, worldSize = 1 } = ranksOf(options) ?? {};
  const own = checks.filter((_, index) => index % worldSize === rank);
  const beforeWriting = (): Promise<void> => assertChecksPass(own, reading);
  return commitPlan(destination, output, plan, sources, { ...options, ...reading, report, beforeWriting });
}

export function resultOf(
  { from, to, output, plan, report: { omitted, warnings } }: Conversion,
  committed: Committed,
  written: readonly StagedFile[] = plan,
): ConvertResult {
  const folder = output.kind === "run" ? `${output.step}/` : "";
  const files = written.map(({ name, size }) => ({ name: folder + name, bytes: size }));
  const bytes = files.reduce((sum, file) => sum + file.bytes, 0);
  return { from, to, files, bytes, omitted, warnings, ...committed };
}

export function impliedFormat(name: string): OutputFormat | undefined {
  const formats = Object.keys(TARGETS) as OutputFormat[];
  return formats.find((format) => TARGETS[format].extensions?.some((ending) => name.endsWith(ending)));
}

export function chooseFormat({ name, path }: Place, options: ConvertOptions): OutputFormat {
  const formats = Object.keys(TARGETS) as OutputFormat[];
  const to = options.to ?? impliedFormat(name);
  if (to === undefined || !formats.includes(to)) {
    const reason =
      to === undefined ? "its name does not say which format to write" : `${to} is not a format that can be written`;
    const hint = `Pass ${option("to")} with one of ${formats.join(", ")}`;
    throw new RestitchError("invalid", reason, { file: path, hint });
  }
  for (const key of formats.flatMap((format) => TARGETS[format].options ?? [])) {
    if (options[key] === undefined || options[key] === false || TARGETS[to].options?.includes(key)) continue;
    if (key === "config" && (options.names || options.fillFrom || options.mergeLora || options.dequantize)) continue;
    const takers = formats.filter((format) => TARGETS[format].options?.includes(key));
    throw new RestitchError("invalid", `${option(key)} means nothing for ${to}`, {
      hint: `It goes with ${takers.map((format) => option("to", format)).join(" or ")}`,
    });
  }
  return to;
}
