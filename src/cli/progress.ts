import type { Progress } from "../engine/execute.ts";
import { formatBytes, formatDuration } from "./output.ts";

const BAR_WIDTH = 24;
const TERMINAL_INTERVAL_MS = 100;
/** In a log, a line now and then is enough. */
const LOG_INTERVAL_MS = 10_000;

export function describeProgress({ bytesDone, bytesTotal }: Progress, seconds: number): string {
  const share = bytesDone / bytesTotal;
  const bar = "#".repeat(Math.round(share * BAR_WIDTH)).padEnd(BAR_WIDTH, "-");
  const rate = `${formatBytes(bytesDone / seconds)}/s`;
  const left = `${formatDuration(seconds / share - seconds)} left`;
  return `[${bar}] ${formatBytes(bytesDone)} of ${formatBytes(bytesTotal)}, ${rate}, ${share < 1 ? left : "finishing"}`;
}

/** Runs `job` with a progress bar on stderr, which is gone when the job ends. */
export async function withProgress<T>(job: (onProgress: (progress: Progress) => void) => Promise<T>): Promise<T> {
  const { stderr } = process;
  const interval = stderr.isTTY ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS;
  let started: number | undefined;
  let stage: Progress["stage"];
  let shown: number | undefined;
  try {
    return await job((progress) => {
      const now = performance.now();
      if (progress.stage !== stage) [stage, started] = [progress.stage, now];
      started ??= now;
      const isLast = shown !== undefined && progress.bytesDone === progress.bytesTotal;
      if (now - (shown ?? started) < interval && !isLast) return;
      shown = now;
      const line = (stage ? "downloading " : "") + describeProgress(progress, (now - started) / 1000);
      stderr.write(stderr.isTTY ? `\r${line.slice(0, (stderr.columns || 80) - 1)}\x1b[K` : `${line}\n`);
    });
  } finally {
    if (shown !== undefined && stderr.isTTY) stderr.write("\r\x1b[K");
  }
}
