import { constants } from "node:os";
import { RestitchError } from "../errors.ts";
import { printable, say } from "./output.ts";

/** The command did its job, and found damage or a difference. */
export const EXIT_FOUND = 1;
/** The command could not do its job. */
export const EXIT_FAILED = 2;

class Interrupted extends Error {
  readonly exitCode: number;

  constructor(signal: NodeJS.Signals) {
    super(`stopped by ${signal}`);
    this.exitCode = 128 + constants.signals[signal];
  }
}

/** Turns the first Ctrl-C or kill into an abort, so that the job can clean up. A second one ends the process. */
export function interruptSignal(): AbortSignal {
  const controller = new AbortController();
  for (const signal of ["SIGINT", "SIGTERM"] as const)
    process.once(signal, () => controller.abort(new Interrupted(signal)));
  return controller.signal;
}

export function reportFailure(error: unknown, verbose: boolean): void {
  const isExpected = error instanceof RestitchError || error instanceof Interrupted;
  const message = printable(error instanceof Error ? error.message : String(error));
  say(`restitch: ${message}${isExpected || verbose ? "" : ". This may be a bug; --verbose shows where"}`);
  for (let cause = error; verbose && cause instanceof Error; cause = cause.cause)
    say((cause.stack ?? "").replace(cause.message, printable));
  process.exitCode = error instanceof Interrupted ? error.exitCode : EXIT_FAILED;
}
