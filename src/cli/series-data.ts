// What `steps --html` hands to the page's script.
import { getOrInsert } from "../collections.ts";
import { printable } from "./output.ts";

const FIGURES = ["change", "rms", "greatest", "secondMoment", "nan"] as const;
export type Figure = (typeof FIGURES)[number];

/** Each figure has a value, or null, for each step. */
export type SeriesTensor = { readonly name: string } & Record<Figure, (number | null)[]>;

export interface SeriesData {
  readonly origin: string;
  readonly iterations: readonly string[];
  readonly warnings: readonly string[];
  readonly tensors: readonly SeriesTensor[];
  readonly alarms: readonly { readonly iteration: string; readonly tensor: string; readonly reason: string }[];
}

/** The part of `StepsResult` that is drawn. */
interface Series {
  readonly alarms?: readonly { iteration: number | string; tensor: string; reason: string }[];
  readonly steps: readonly {
    iteration: number | string;
    state: string;
    tensors?: readonly ({ name: string } & Partial<Record<Figure, number>>)[];
  }[];
}

export function seriesData(origin: string, { steps, alarms = [] }: Series): SeriesData {
  const measured = steps.filter(({ tensors }) => tensors);
  const tensors = new Map<string, SeriesTensor>();
  const blank = (): null[] => measured.map(() => null);
  for (const [index, step] of measured.entries()) {
    for (const { name, ...figures } of step.tensors ?? []) {
      const series = getOrInsert(tensors, name, () => ({
        name: printable(name),
        ...{ change: blank(), rms: blank(), greatest: blank(), secondMoment: blank(), nan: blank() },
      }));
      for (const key of FIGURES)
        if (figures[key] !== undefined) series[key][index] = Number(figures[key].toPrecision(4));
    }
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  return {
    origin: printable(origin),
    iterations: measured.map(({ iteration }) => String(iteration)),
    warnings: steps.flatMap(({ iteration, state, tensors }) => (tensors ? [] : `Iteration ${iteration} is ${state}`)),
    tensors: [...tensors.values()].sort((a, b) => compare(a.name, b.name)),
    alarms: alarms.map((it) => ({ iteration: String(it.iteration), tensor: printable(it.tensor), reason: it.reason })),
  };
}
