// Finds the steps and tensors of a run that stand out. docs/runs.md states the rules.
import { getOrInsert, groupBy } from "../collections.ts";
import type { Iteration } from "../formats/run-folder.ts";
import type { DType } from "../tensor/dtype.ts";
import type { TensorStatistics } from "./statistics.ts";

/** A tensor that stands out at a step. */
export interface Alarm {
  readonly iteration: number | "release";
  readonly tensor: string;
  /** Which figure stands out. */
  readonly kind: "non-finite" | "change" | "greatest" | "second-moment";
  /** How many times its usual size that figure is. */
  readonly ratio?: number;
  /** The same, in words. */
  readonly reason: string;
}

interface Point extends TensorStatistics {
  readonly iteration: Iteration;
  /** The iterations since the step before. */
  readonly gap: number;
  /** The RMS of the change. Unlike the relative change, it is steady for a weight that began near zero. */
  readonly movement?: number;
}

/** Warm-up alone can triple the movement from one step to the next, and Adam's second moment is a square. */
const FIGURES = [
  { kind: "change", words: "change", limit: 5, of: (it: Point) => it.movement },
  { kind: "greatest", words: "greatest value", limit: 5, of: (it: Point) => it.greatest },
  { kind: "second-moment", words: "second moment", limit: 25, of: (it: Point) => it.secondMoment },
] as const;
type Figure = (typeof FIGURES)[number];

/** How many calm steps a figure is compared with. */
const HISTORY = 3;
/** A relative change that rounding alone can make. */
const ROUNDING: Partial<Record<DType, number>> = { float64: 1e-6, float32: 1e-6, float16: 1e-4, bfloat16: 1e-3 };

const median = (values: readonly number[]): number => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1];

/** The gravest first; but what came before the first NaN leads, as its likely cause. */
export function findAlarms(steps: readonly { iteration: Iteration; tensors?: readonly TensorStatistics[] }[]): Alarm[] {
  const series = new Map<string, Point[]>();
  for (const { iteration, tensors = [] } of steps) {
    for (const tensor of tensors) {
      const points = getOrInsert(series, tensor.name, () => []);
      const before = points.at(-1);
      const gap = Number(iteration) - Number(before?.iteration) || Number.POSITIVE_INFINITY;
      const movement = before && tensor.change !== undefined ? tensor.change * before.rms : undefined;
      points.push({ ...tensor, iteration, gap, movement });
    }
  }
  const expectedFirst = firstMovements([...series.values()]);
  const alarms = [...series.values()].flatMap((points) => {
    const spikes = FIGURES.flatMap((figure) => spikesOf(points, figure, expectedFirst.get(points)));
    const found = [...nonFinite(points), ...spikes.sort(byRatio)];
    return Array.from(groupBy(found, ({ iteration }) => iteration).values(), ([gravest]) => gravest);
  });
  const order = new Map(steps.map(({ iteration }, index) => [iteration, index]));
  const placeOf = ({ iteration }: Alarm): number => order.get(iteration) as number;
  const broken = alarms.filter(({ ratio }) => ratio === undefined).sort((a, b) => placeOf(a) - placeOf(b));
  const spikes = alarms.filter(({ ratio }) => ratio !== undefined).sort(byRatio);
  const leads = (alarm: Alarm): boolean => broken.length > 0 && placeOf(alarm) < placeOf(broken[0]);
  return [...spikes.filter(leads), ...broken, ...spikes.filter((alarm) => !leads(alarm))];
}

function byRatio({ ratio: a = 0 }: Alarm, { ratio: b = 0 }: Alarm): number {
  return b - a;
}

/** A mask holds infinities from the start, so only new ones count. */
function nonFinite(points: readonly Point[]): Alarm[] {
  return points.flatMap(({ iteration, name, nan, infinite }, index): Alarm[] => {
    const before = points[index - 1];
    const isNew = nan > 0 ? !before?.nan : infinite > 0 && before?.infinite === 0;
    const reason = nan > 0 ? `${nan} of its values are NaN` : `${infinite} of its values are infinite`;
    return isNew ? [{ iteration, tensor: name, kind: "non-finite", reason }] : [];
  });
}

/**
 * The first movement has no history. It is held to the later ones, scaled by how much faster the whole model moved at
 * first; or, where there are none, to the same weight in other layers.
 */
function firstMovements(all: readonly Point[][]): Map<Point[], number> {
  const moved = all.filter((points) => points[1]?.movement);
  const first = (points: Point[]): number => points[1].movement as number;
  const later = (points: Point[]): number[] => points.slice(2, 2 + HISTORY).flatMap((it) => it.movement || []);
  const goOn = moved.filter((points) => later(points).length > 0);
  const pace = Math.max(1, median(goOn.map((points) => first(points) / Math.min(...later(points)))));
  const expected = new Map<Point[], number>();
  for (const layers of groupBy(moved, ([{ name }]) => name.replace(/\d+/g, "")).values()) {
    const usual = layers.length > 2 ? median(layers.map(first)) : undefined;
    for (const points of layers) {
      // A spike that passes moves the weight twice, so the one movement after it says nothing.
      const own = later(points).length > 1 || (later(points).length > 0 && usual === undefined);
      const value = own ? pace * Math.min(...later(points)) : usual;
      if (value !== undefined) expected.set(points, value);
    }
  }
  return expected;
}

/** Of several steps in a row that stand out, only the first is named: the rest are its aftermath. */
function spikesOf(points: readonly Point[], { kind, words, limit, of }: Figure, firstMovement?: number): Alarm[] {
  const alarms: Alarm[] = [];
  const calm: Point[] = [];
  let wasSpike = false;
  for (const [index, point] of points.entries()) {
    const value = of(point);
    if (value === undefined || (value === 0 && kind !== "change")) continue;
    // A longer gap between saves allows a larger figure.
    const earlier = calm.slice(-HISTORY).map((it) => (of(it) as number) * Math.max(1, point.gap / it.gap || 1));
    if (kind === "change" && index === 1 && firstMovement !== undefined) earlier.push(firstMovement);
    const floor = kind === "change" ? (ROUNDING[point.dtype] ?? 0.05) * points[index - 1].rms : 0;
    // The first step may be the initial state, from which a level can rise by any factor.
    const isKnown = earlier.length > (kind === "change" ? 0 : 1);
    const ratio = isKnown ? value / Math.max(floor, ...earlier) : 0;
    // The figures of a few elements are noisy.
    const isSpike = ratio > limit * (1 + 8 / point.count);
    if (!isSpike) calm.push(point);
    else if (!wasSpike) {
      const reason = `its ${words} is ${Number(ratio.toPrecision(2))} times the usual`;
      alarms.push({ iteration: point.iteration, tensor: point.name, kind, ratio, reason });
    }
    wasSpike = isSpike;
  }
  return alarms;
}
