// The entry point of a worker thread. It answers requests in the order they come.
import { parentPort } from "node:worker_threads";
import { toErrorRecord } from "../errors.ts";
import type { ArenaLayout } from "./budget.ts";
import { Machine } from "./machine.ts";
import type { Outcome, Program } from "./program.ts";

/** With a program, run it; without, the job is over. */
export interface Request {
  readonly layout: ArenaLayout;
  readonly program?: Program;
}

let machine: Machine | undefined;

function answer({ layout, program }: Request): Outcome {
  try {
    const current = machine ?? new Machine(layout);
    machine = program && current;
    if (program) return current.run(program);
    current.close();
    return { crcs: [] };
  } catch (error) {
    return { crcs: [], failure: { error: toErrorRecord(error), at: 0 } };
  }
}

parentPort?.on("message", (request: Request) => parentPort?.postMessage(answer(request)));
parentPort?.postMessage("ready");
