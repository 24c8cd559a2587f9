// The entry point of a worker thread.
import { parentPort } from "node:worker_threads";
import { toErrorRecord } from "../errors.ts";
import type { ArenaLayout } from "./budget.ts";
import { Machine } from "./machine.ts";
import type { Outcome, Program } from "./program.ts";
import { FailedRead } from "./read-ahead.ts";

/** With a program, run it; without, the job is over. */
export interface Request {
  readonly id: number;
  readonly layout: ArenaLayout;
  readonly work?: { readonly program: Program; readonly arena: number };
}

export type Reply = "ready" | { readonly id: number; readonly outcome: Outcome };

let machine: Machine | undefined;

async function answer({ layout, work }: Request): Promise<Outcome> {
  try {
    const current = machine ?? new Machine(layout);
    machine = work && current;
    if (work) return await current.run(work.program, work.arena);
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
