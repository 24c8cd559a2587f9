import { constants } from "node:os";
import { type ErrorDetails, RestitchError } from "../errors.ts";
import type { CommonFlags } from "./arguments.ts";
import { print, printable, say } from "./output.ts";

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

/** Says why the command failed and sets the exit code. With `json`, stdout gets the error too. */
export function reportFailure(error: unknown, { json, verbose }: CommonFlags = {}): void {
  const message = error instanceof Error ? error.message : String(error);
  const known = error instanceof RestitchError ? error : undefined;
  const code = error instanceof Interrupted ? "interrupted" : (known?.code ?? "internal");
  const advice = code === "internal" && !verbose ? ". This may be a bug; --verbose shows where" : "";
  say(`restitch: ${printable(message)}${advice}`);
  for (let cause = error; verbose && cause instanceof Error; cause = cause.cause)
    say((cause.stack ?? "").replace(cause.message, printable));
  if (json) printErrorJson(code, message, known);
  process.exitCode = error instanceof Interrupted ? error.exitCode : EXIT_FAILED;
}

export function errorJson(code: string, message: string, { file, tensor, hint }: ErrorDetails = {}): object {
  return { error: { code, message, file: file ?? null, tensor: tensor ?? null, hint: hint ?? null } };
}

export function printErrorJson(...error: Parameters<typeof errorJson>): void {
  print(JSON.stringify(errorJson(...error), null, 2));
}
