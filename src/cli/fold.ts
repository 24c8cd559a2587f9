import { consecutiveRuns, groupBy } from "../collections.ts";

/** Items whose names differ only in their numbers. */
export interface Fold<T> {
  /** Such as `layers.{0..31}.mlp.weight`. */
  readonly name: string;
  readonly items: readonly T[];
}

const NUMBER = /(?<=^|[._])\d+(?=$|[._/])/g;

/** Folds repeated layers and experts into one line each. Only items of the same `kind` go together. */
export function fold<T extends { name: string }>(items: readonly T[], kind = (_item: T) => ""): Fold<T>[] {
  const groups = groupBy(items, (item) => `${item.name.replace(NUMBER, "\0")}\0${kind(item)}`);
  return Array.from(groups.values(), (group) => {
    const numbers = group.map(({ name }) => (name.match(NUMBER) ?? []).map(Number));
    let position = 0;
    const name = group[0].name.replace(NUMBER, (text) => {
      const at = position++;
      const values = [...new Set(numbers.map((row) => row[at]))].sort((a, b) => a - b);
      return values.length === 1 ? text : `{${ranges(values)}}`;
    });
    return { name, items: group };
  });
}

/** `0..3,7` */
export function ranges(values: readonly number[]): string {
  const texts = consecutiveRuns(values).map((run) => run.join(".."));
  return (texts.length > 4 ? [...texts.slice(0, 2), "…", texts.at(-1)] : texts).join(",");
}
