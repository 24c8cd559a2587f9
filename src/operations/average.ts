import type { Blend } from "../engine/computed.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { option } from "../option-names.ts";
import { Report } from "../state/report.ts";
import { locate } from "../storage/locate.ts";
import { Place } from "../storage/place.ts";
import { averaged, matchWeights, type Term } from "../transforms/average.ts";
import { withoutModelCard } from "../transforms/given-files.ts";
import { assertSameModules, assertScaledAlike, lastSteps, openTerm, published } from "./average/sources.ts";
import { type ConvertOptions, type ConvertResult, carryOut, planConversion, resultOf } from "./convert.ts";

/** Options of {@link average}. With neither `weights` nor `ema`, all sources count alike. */
export interface AverageOptions extends ConvertOptions {
  /** Take this many complete steps of one run folder, counting back from `iteration` or the tracker's. */
  last?: number;
  /** How much each source counts, oldest first. They are scaled to a sum of 1. */
  weights?: readonly number[];
  /** Start from the first source, and take in each later one as `ema × average + (1 - ema) × source`. */
  ema?: number;
}

/** What {@link average} wrote, or in a dry run would write. */
export interface AverageResult extends ConvertResult {
  /** The checkpoints that were averaged, in order. */
  readonly sources: readonly string[];
}

/**
 * Averages the weights of several checkpoints of one model, in any formats and layouts, in fixed memory. It sums in
 * float32 and rounds once. Names, config and counters are those of the last source.
 *
 * @example
 * ```ts
 * await average("runs/llama", "out/average.safetensors", { last: 2 });
 * ```
 */
export async function average(
  sources: string | readonly string[],
  destination: string,
  options: AverageOptions = {},
): Promise<AverageResult> {
  const report = new Report(options.allow);
  const places = await Promise.all([sources].flat().map((source) => locateSource(source)));
  if (options.last === undefined ? places.length < 2 : places.length !== 1) {
    throw new RestitchError("invalid", `give several checkpoints, or one run folder and ${option("last")}`);
  }
  const chosen =
    options.last === undefined
      ? places.map((place) => ({ place, iteration: options.iteration }))
      : await lastSteps(places[0], options.last, options, report);
  const blend = blendOf(chosen.length, options);
  const opened = [];
  for (const source of chosen) opened.push(await openTerm(source, options, report));
  await assertScaledAlike(opened, report);

  let terms: readonly Term[] = opened;
  let rest = { ...options, weightsOnly: true, sourceRanks: undefined };
  let matched = matchWeights(terms);
  if (matched instanceof RestitchError) {
    // Trainers name, fuse and pad one model differently. Its published form is common to them all.
    terms = await published(opened, matched, options, report);
    rest = { ...rest, include: undefined, exclude: undefined, config: undefined };
    matched = matchWeights(terms);
    if (matched instanceof RestitchError) throw matched;
  }
  const mean = averaged(terms, matched, { blend, willCast: options.dtype !== undefined, report });
  await assertSameModules(opened, report);
  const guards = [matched[0][terms.length - 1].name];
  const checks = [...opened.flatMap((it) => it.checks.map((check) => ({ ...check, guards }))), ...(mean.checks ?? [])];
  const snapshot = { ...withoutModelCard(mean, report), checks, warnings: report.warnings };

  const target = await locate(destination);
  const conversion = await planConversion(chosen[chosen.length - 1].place, target, rest, snapshot);
  conversion.report.omitted.push(...report.omitted);
  const origins = opened.map((it) => it.snapshot.origin);
  const read = chosen.flatMap(({ place }, index) => [place, new Place(place.storage, origins[index])]);
  const committed = await carryOut({ ...conversion, sources: [...read, ...conversion.sources] }, target, rest);
  return { ...resultOf(conversion, committed), sources: origins };
}

/** The operations are those of the plain torch code for each kind of average, so that the bits are too. */
function blendOf(count: number, { weights, ema }: AverageOptions): Blend {
  const invalid = (reason: string): RestitchError => new RestitchError("invalid", reason);
  const each = (keep: number, add: number): [number, number][] => Array(count - 1).fill([keep, add]);
  if (ema !== undefined) {
    if (weights) throw invalid(`give ${option("weights")} or ${option("ema")}, not both`);
    if (!(ema >= 0 && ema < 1)) throw invalid(`${option("ema")} must be at least 0 and below 1, not ${ema}`);
    return { factors: each(ema, 1 - ema), divisor: 1 };
  }
  if (!weights) return { factors: each(1, 1), divisor: count };
  if (weights.length !== count)
    throw invalid(`${option("weights")} has ${weights.length} numbers for ${count} sources`);
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  if (!(total > 0 && Number.isFinite(total))) throw invalid(`${option("weights")} must add up to more than 0`);
  const [first, ...others] = weights.map((weight) => weight / total);
  return { factors: others.map((weight, index) => [index === 0 ? first : 1, weight]), divisor: 1 };
}
