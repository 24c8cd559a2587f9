import { type ListedStep, type StepsOptions, steps } from "../../operations/steps.ts";
import type { Alarm } from "../../runs/alarms.ts";
import type { TensorStatistics } from "../../runs/statistics.ts";
import type { CommonFlags } from "../arguments.ts";
import { printJson } from "../json.ts";
import { formatBytes, formatFigure, plural, print, table } from "../output.ts";
import { runJob } from "../progress.ts";

const MAX_ALARMS = 8;

export async function run(folder: string, flags: CommonFlags & StepsOptions & { html?: string }): Promise<void> {
  const stats = flags.stats ?? flags.html !== undefined;
  const page = flags.html === undefined ? undefined : await (await import("../page-file.ts")).pageAt(flags.html);
  const result = await runJob(flags, (options) => steps(folder, { ...options, stats }));
  await page?.write("series", (await import("../series-data.ts")).seriesData(folder, result));
  if (flags.json) return printJson(result);
  const { alarms, steps: listed } = result;
  const wantsTensors = Array.isArray(flags.stats) || (alarms && flags.verbose);
  const parts = [alarms && alarmLines(alarms, flags), stepLines(listed, alarms !== undefined)];
  if (wantsTensors) parts.push(tensorLines(listed));
  print(parts.flatMap((lines) => lines?.join("\n") ?? []).join("\n\n"));
}

function alarmLines(alarms: readonly Alarm[], { verbose }: CommonFlags): string[] {
  if (alarms.length === 0) return ["Nothing stands out"];
  const shown = verbose ? alarms : alarms.slice(0, MAX_ALARMS);
  const more = alarms.length - shown.length;
  return [
    ...table(shown.map(({ iteration, tensor, reason }) => [`iteration ${iteration}`, tensor, reason])),
    ...(more > 0 ? [`and ${plural(more, "other")}, which --verbose lists`] : []),
  ];
}

const FIGURES = ["rms", "greatest", "NaNs", "change", "2nd moment"];

function figuresOf({ rms, greatest, nan, change, secondMoment }: Partial<TensorStatistics>): string[] {
  return [rms, greatest, nan, change, secondMoment].map(formatFigure);
}

/** All of a step's weights as one, except that `change` is the largest of any. */
function summary(tensors: readonly TensorStatistics[]): Partial<TensorStatistics> {
  const valuesOf = (key: "rms" | "greatest" | "change" | "secondMoment"): [number, number][] =>
    tensors.flatMap((it) => (it[key] === undefined ? [] : [[it[key], it.count]]));
  const largest = (values: [number, number][]): number | undefined =>
    values.length > 0 ? values.reduce((most, [value]) => Math.max(most, value), 0) : undefined;
  const rms = (values: [number, number][]): number | undefined => {
    const count = values.reduce((sum, [, each]) => sum + each, 0);
    return count > 0 ? Math.sqrt(values.reduce((sum, [value, each]) => sum + value ** 2 * each, 0) / count) : undefined;
  };
  return {
    rms: rms(valuesOf("rms")),
    greatest: largest(valuesOf("greatest")),
    nan: tensors.reduce((sum, { nan }) => sum + nan, 0),
    change: largest(valuesOf("change")),
    secondMoment: rms(valuesOf("secondMoment")),
  };
}

function stepLines(listed: readonly ListedStep[], hasStats: boolean): string[] {
  const rows = listed.map(({ iteration, path, bytes, time = "", state, reason = "", tensors }) => [
    ...[String(iteration), formatBytes(bytes), time.replace(/T(.*)\..*/, " $1"), state],
    ...(hasStats ? figuresOf(tensors ? summary(tensors) : {}) : []),
    reason || path,
  ]);
  const heading = ["iteration", "size", "time (UTC)", "state", ...(hasStats ? FIGURES : []), ""];
  return table([heading, ...rows], hasStats ? [0, 1, 4, 5, 6, 7, 8] : [0, 1]);
}

function tensorLines(listed: readonly ListedStep[]): string[] {
  const rows = listed.flatMap(({ iteration, tensors = [] }) =>
    tensors.map((tensor) => [tensor.name, String(iteration), ...figuresOf(tensor)]),
  );
  const { compare } = new Intl.Collator("en", { numeric: true });
  return table([["tensor", "iteration", ...FIGURES], ...rows.sort(([a], [b]) => compare(a, b))], [1, 2, 3, 4, 5, 6]);
}
