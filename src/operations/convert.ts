import { refuseEvidentDamage } from "../checks/evident.ts";
import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { type Plan, planFiles } from "../engine/plan.ts";
import type { ReadOptions } from "../engine/read.ts";
import { RestitchError, withDetails } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import { type OutputFormat, TARGETS } from "../formats/registry.ts";
import type { FormatOptions, Output } from "../formats/writer.ts";
import type { RuleOptions } from "../rules/rule.ts";
import type { AllowKind } from "../state/allow.ts";
import { assertChecksPass, checksOf, type ValueCheck } from "../state/checks.ts";
import { type Omission, Report } from "../state/report.ts";
import { isWeight } from "../state/roles.ts";
import { locate, locateSource } from "../storage/locate.ts";
import { Place } from "../storage/place.ts";
import type { StagedFile } from "../storage/staging/staging.ts";
import type { FloatDType } from "../tensor/dtype.ts";
import { castWeights, withMasters } from "../transforms/cast-weights.ts";
import { adapt } from "../transforms/rename.ts";
import { type Selection, select, stripPrefix } from "../transforms/select.ts";
import { assertAccountedFor } from "./account.ts";
import { type Addition, type CommitOptions, type Committed, commitPlan, ranksOf } from "./commit.ts";

/** Options of {@link convert}. */
export interface ConvertOptions extends Selection, RuleOptions, FormatOptions, CommitOptions, Resources {
  /** The format to write. A destination that ends in `.safetensors`, `.pt`, `.pdparams` or the like implies it. */
  to?: OutputFormat;
  /** Which step of a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Remove this from the names that begin with it. */
  stripPrefix?: string;
  /** Round floating weights to this dtype, as torch does. Optimizer state is never cast. */
  dtype?: FloatDType;
  /**
   * Fold a LoRA adapter into the weights: the one at this path, or with `true` the one inside the source. The output
   * then holds weights only.
   */
  mergeLora?: boolean | string;
  /** Multiply float8 weights by their scales, and store them as `dtype`, or else as the config's. */
  dequantize?: boolean;
  /** Lossy outputs to accept, each of which is otherwise refused. */
  allow?: readonly AllowKind[];
  /** Whether to check the source's stored checksums. The default is true. */
  check?: boolean;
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
 * destination appears whole or not at all. `source` may list several folders that hold one checkpoint between them,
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

/** Of `destination`, only the name matters here. */
export async function planConversion(source: Place, destination: Place, options: ConvertOptions): Promise<Conversion> {
  const { iteration, check = true, signal, memory, threads } = options;
  signal?.throwIfAborted();
  const to = chooseFormat(destination, options);
  const worldSize = ranksOf(options)?.worldSize ?? 1;
  const weightsOnly = options.weightsOnly || Boolean(options.mergeLora) || TARGETS[to].weightsOnly?.(options);
  const [whole, write] = await Promise.all([
    openSnapshot(source, { iteration, check, weightsOnly }),
    TARGETS[to].load(destination.name),
  ]);
  const { origin } = whole;

  const report = new Report(options.allow);
  for (const warning of whole.warnings ?? []) report.warn(warning);
  if (to !== "safetensors" && [...(whole.notes?.keys() ?? [])].some((key) => key !== "format")) {
    report.omitted.push({ name: "__metadata__", kind: "object", reason: "only a single safetensors file keeps it" });
  }
  let snapshot = select(whole, options, report, TARGETS[to].needs);
  const selected = snapshot.entries;
  if (options.mergeLora || options.dequantize) {
    snapshot = await (await import("../transforms/apply.ts")).transformValues(snapshot, whole, options, report);
    options = { ...options, config: undefined };
  }
  if (options.dtype !== undefined)
    snapshot = castWeights(
      TARGETS[to].hasMasters ? withMasters(snapshot) : snapshot,
      options.dtype,
      whole.entries,
      report,
    );
  if (options.stripPrefix) snapshot = stripPrefix(snapshot, options.stripPrefix);

  const reading = { signal, memory, threads, origin, checkShare: check ? CHECK_SHARE : Number.POSITIVE_INFINITY };
  // A check that is known to fail is a better error than any that the writer would give.
  const checks = checksOf(whole.checks, selected);
  await assertChecksPass(checks.filter(({ equal }) => !equal));
  if (check) {
    const wanted = weightsOnly ? selected.filter(isWeight) : selected;
    for (const warning of await refuseEvidentDamage(whole, wanted, source.storage, reading)) report.warn(warning);
  }
  snapshot = await adapt(snapshot, whole, to, { options, report, reading });
  const output = await write(snapshot, { options, report, reading }).catch((error) => {
    throw withDetails(error, { file: origin });
  });
  const plan = planFiles(
    output.kind === "file" ? [{ name: destination.name, segments: output.segments }] : output.files,
    origin,
  );
  assertAccountedFor(snapshot, plan, report);
  if (plan.length < worldSize) {
    report.warn(`ranks write whole files, and this output has ${plan.length} for ${worldSize} ranks`);
  }
  const adapter = typeof options.mergeLora === "string" ? [await locate(options.mergeLora)] : [];
  const sources = [...adapter, source, new Place(source.storage, origin)];
  return { from: whole.format, to, output, plan, report, checks, sources, reading };
}

export async function carryOut(
  { output, plan, report, checks, sources, reading }: Conversion,
  destination: Place,
  options: ConvertOptions & { addition?: Addition },
): Promise<Committed> {
  if (!options.dryRun) await assertChecksPass(checks, reading);
  return commitPlan(destination, output, plan, sources, { ...options, ...reading, report });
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

function chooseFormat({ name, path }: Place, options: ConvertOptions): OutputFormat {
  const formats = Object.keys(TARGETS) as OutputFormat[];
  const to = options.to ?? impliedFormat(name);
  if (to === undefined || !formats.includes(to)) {
    const reason =
      to === undefined ? "its name does not say which format to write" : `${to} is not a format that can be written`;
    throw new RestitchError("invalid", reason, { file: path, hint: `Pass --to with one of ${formats.join(", ")}` });
  }
  for (const option of formats.flatMap((format) => TARGETS[format].options ?? [])) {
    if (options[option] === undefined || options[option] === false || TARGETS[to].options?.includes(option)) continue;
    if (option === "config" && options.names) continue;
    if (option === "config" && (options.mergeLora || options.dequantize)) continue;
    const flag = option.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
    const takers = formats.filter((format) => TARGETS[format].options?.includes(option));
    throw new RestitchError("invalid", `--${flag} means nothing for ${to}`, {
      hint: `It goes with --to ${takers.join(" or ")}`,
    });
  }
  return to;
}
