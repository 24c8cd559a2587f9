import type { SingleBar } from "cli-progress";
import prettyMs from "pretty-ms";
import type { Progress } from "../engine/execute.ts";
import { interruptSignal } from "./exit.ts";
import { formatBytes } from "./output.ts";

const TERMINAL_INTERVAL_MS = 100;
/** In a log, a line now and then is enough. */
const LOG_INTERVAL_MS = 10_000;
const STAGES = { download: "downloaded ", measure: "measured " };

export function describeProgress({ bytesDone, bytesTotal, stage }: Progress, ms: number): string {
  const left = prettyMs((ms * bytesTotal) / bytesDone - ms, { secondsDecimalDigits: 0 });
  const done = `${stage ? STAGES[stage] : ""}${formatBytes(bytesDone)} of ${formatBytes(bytesTotal)}`;
  return `${done}, ${formatBytes((1000 * bytesDone) / ms)}/s, ${bytesDone < bytesTotal ? `${left} left` : "finishing"}`;
}

async function createBar(): Promise<SingleBar> {
  const { SingleBar } = await import("cli-progress");
  const look = { format: "[{bar}] {text}", barsize: 24, linewrap: true, clearOnComplete: true };
  return new SingleBar({ ...look, noTTYOutput: true, notTTYSchedule: LOG_INTERVAL_MS });
}

/** Runs `job` with a progress bar on stderr, which is gone when the job ends. A short job shows none. */
export async function withProgress<T>(job: (onProgress: (progress: Progress) => void) => Promise<T>): Promise<T> {
  const delay = process.stderr.isTTY ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS;
  let stage: { name: Progress["stage"]; started: number } | undefined;
  let bar: Promise<SingleBar> | undefined;
  try {
    return await job((progress) => {
      if (!stage || stage.name !== progress.stage) stage = { name: progress.stage, started: performance.now() };
      const ms = performance.now() - stage.started;
      if (ms < delay || progress.bytesDone === 0) return;
      const [share, payload] = [progress.bytesDone / progress.bytesTotal, { text: describeProgress(progress, ms) }];
      bar ??= createBar();
      void bar.then((it) => (it.isActive ? it.update(share, payload) : it.start(1, share, payload)));
    });
  } finally {
    (await bar)?.stop();
  }
}

/** Runs a job of the library with a progress bar, so that Ctrl-C stops it cleanly. */
export function runJob<Flags, T>(flags: Flags, job: (options: Flags) => Promise<T>): Promise<T> {
  return withProgress((onProgress) => job({ ...flags, signal: interruptSignal(), onProgress }));
}
