/** Enough requests in flight to hide the latency of remote storage. */
export const REQUESTS_IN_FLIGHT = 16;

/** Maps with at most `limit` calls in flight. After a failure it starts no more, and waits for those that run. */
export async function mapConcurrently<T, R>(
  items: readonly T[],
  work: (item: T, index: number) => Promise<R>,
  limit = REQUESTS_IN_FLIGHT,
): Promise<R[]> {
  const results = new Array<R>(items.length);
  const failures: unknown[] = [];
  let next = 0;
  const lane = async (): Promise<void> => {
    while (next < items.length && failures.length === 0) {
      const index = next++;
      try {
        results[index] = await work(items[index], index);
      } catch (error) {
        failures.push(error);
      }
    }
  };
  await Promise.all(Array.from({ length: Math.min(limit, items.length) }, lane));
  if (failures.length > 0) throw failures[0];
  return results;
}

/** Runs the work that it is given once a turn is free. */
export type Limiter = <T>(work: () => Promise<T>) => Promise<T>;

/** Lets `limit` pieces of work run at once, and the rest in the order they came. */
export function limiter(limit: number): Limiter {
  const waiting: (() => void)[] = [];
  let running = 0;
  return async (work) => {
    if (running < limit) running++;
    else await new Promise<void>((resolve) => waiting.push(resolve));
    try {
      return await work();
    } finally {
      const next = waiting.shift();
      if (next) next();
      else running--;
    }
  };
}
