// The entry point of a worker thread.
import { parentPort } from "node:worker_threads";
import { toErrorRecord } from "../errors.ts";
import type { ArenaLayout } from "./budget.ts";
import { Machine, type Task } from "./machine.ts";
import type { Outcome } from "./program.ts";
import { FailedRead } from "./read-ahead.ts";

/** With a task, run it; without, the job is over. */
export interface Request {
  readonly id: number;
  readonly layout: ArenaLayout;
  readonly task?: Task;
}

export type Reply = "ready" | { readonly id: number; readonly outcome: Outcome };

let machine: Machine | undefined;

async function answer({ layout, task }: Request): Promise<Outcome> {
  try {
    const current = machine ?? new Machine(layout);
    machine = task && current;
    if (task) return await current.run(task);
    await current.close();
    return { crcs: [] };
  } catch (error) {
    const { cause, at } = error instanceof FailedRead ? error : { cause: error, at: 0 };
    return { crcs: [], failure: { error: toErrorRecord(cause), at } };
  }
}

const reply = (message: Reply): void => parentPort?.postMessage(message);

parentPort?.on("message", async (request: Request) => reply({ id: request.id, outcome: await answer(request) }));
reply("ready");
