import { RestitchError } from "../errors.ts";
import { Channel } from "./channel.ts";
import { after, Endpoint, GRACE_MS, timeoutOf } from "./endpoint.ts";
import { BrokenGroupError } from "./failure.ts";
import { Group } from "./group.ts";
import { LocalTransport } from "./local-transport.ts";
import type { ProcessGroup, ProcessGroupOptions } from "./process-group.ts";

/**
 * Runs `main` as each of `size` ranks inside this process, and returns the results in rank order. The ranks take
 * turns on this thread. If one throws, the others' group calls fail, and once they have ended (or the timeout has
 * passed) its error is thrown.
 */
export async function runRanks<T>(
  size: number,
  main: (group: ProcessGroup) => T | Promise<T>,
  options: ProcessGroupOptions = {},
): Promise<T[]> {
  if (!Number.isInteger(size) || size < 1) {
    throw new RestitchError("invalid", `the number of ranks must be a whole number from 1 up, not ${size}`);
  }
  const timeout = timeoutOf(options);
  const ranks = localRanks(size, timeout);
  const results = new Array<T>(size);
  const errors: unknown[] = [];
  let grace: NodeJS.Timeout | undefined;

  await new Promise((finish) => {
    const running = ranks.map(async ({ group, endpoint }) => {
      try {
        results[group.rank] = await main(group);
        await group.close();
      } catch (error) {
        errors.push(error);
        endpoint.abortAll(error);
        // A rank that has already been silent for the whole timeout is not waited for again.
        grace ??= after(endpoint.sawTimeout ? Math.min(timeout, GRACE_MS) : timeout, () => finish(undefined));
      }
    });
    Promise.all(running).then(finish, finish);
  });
  clearTimeout(grace);
  if (errors.length > 0) throw errors.find((error) => !(error instanceof BrokenGroupError)) ?? errors[0];
  return results;
}

/** A group of this process alone. */
export function singleRank(options: ProcessGroupOptions = {}): ProcessGroup {
  return localRanks(1, timeoutOf(options))[0].group;
}

function localRanks(size: number, timeout: number): { group: ProcessGroup; endpoint: Endpoint }[] {
  return LocalTransport.connect(size).map((transport) => {
    const endpoint = new Endpoint(transport, timeout);
    return { group: new Group(Channel.ofJob(endpoint), () => endpoint.leaveAll()), endpoint };
  });
}
