// What arrays and maps lack on Node 20, and how messages shorten long lists.

/** As `Map.groupBy` does from Node 21. Groups are in the order of their first items. */
export function groupBy<T, K>(items: Iterable<T>, keyOf: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) getOrInsert(groups, keyOf(item), () => []).push(item);
  return groups;
}

/** The value at `key`, which is made and kept if there is none. */
export function getOrInsert<K, V>(
  map: Pick<Map<K, V>, "has" | "get"> & { set(key: K, value: V): unknown },
  key: K,
  make: () => NoInfer<V>,
): V {
  const found = map.get(key);
  if (found !== undefined || map.has(key)) return found as V;
  const made = make();
  map.set(key, made);
  return made;
}

/** Each run in rising whole numbers, as its first and its last. A lone number has no last. */
export function consecutiveRuns(values: readonly number[]): number[][] {
  const runs: number[][] = [];
  for (const value of values) {
    const run = runs.at(-1);
    if (run?.at(-1) === value - 1) run[1] = value;
    else runs.push([value]);
  }
  return runs;
}

/** `a, b, c, ...` */
export function abridged(items: readonly (string | number)[], most = 8): string {
  return items.slice(0, most).join(", ") + (items.length > most ? ", ..." : "");
}

/** `a, b, c and 4 more` */
export function examples(items: readonly (string | number)[], most = 3): string {
  return items.slice(0, most).join(", ") + (items.length > most ? ` and ${items.length - most} more` : "");
}
