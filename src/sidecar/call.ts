import type { Progress } from "../engine/execute.ts";

/** A command's line back to the Python call that started it. */
export interface Call {
  /** Aborted by Ctrl-C, and when Python has gone. A command that must finish even then ignores it. */
  readonly signal: AbortSignal;
  /** Passes progress to the caller's callback, if it gave one. */
  readonly onProgress: ((progress: Progress) => void) | undefined;
  /** Runs the caller's handler of this name, on the caller's thread. Rejects once `signal` is aborted. */
  ask<T>(request: string, value?: unknown): Promise<T>;
}

/** Takes the arguments that Python sent, and gives the result to send back. */
export type Command = (args: never, call: Call) => unknown;

/** The path by which any thread opens a descriptor that the sidecar inherited, such as a memfd. */
export function inheritedPath(descriptor: number): string {
  return `/dev/fd/${descriptor}`;
}
