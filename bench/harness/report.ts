import os from "node:os";
import type { Comparison, Sample } from "./job.ts";
import type { Result } from "./measure.ts";

const best = (samples: Sample[]): number => Math.min(...samples.map(({ seconds }) => seconds));
const time = (samples: Sample[]): string => `${best(samples).toPrecision(3)} s (${samples.length})`;
const verdict = (met: boolean): string => (met ? "met" : "**missed**");

/** The ratio, target and result cells. */
function judge({ atMost, speedup }: Comparison, ours: number, peer: number): string[] {
  if (speedup !== undefined) {
    return [`${(peer / ours).toFixed(1)}x as fast`, `at least ${speedup}x`, verdict(peer / ours >= speedup)];
  }
  const ratio = `${(ours / peer).toFixed(2)}x the time`;
  return atMost === undefined ? [ratio, "", ""] : [ratio, `at most ${atMost}x`, verdict(ours / peer <= atMost)];
}

function speedRows({ job, samples }: Result): string[][] {
  const ours = samples.get(job.ours);
  if (job.against.length === 0) return [[job.name, time(ours), "", "", "", "", ""]];
  return job.against.map((comparison) => {
    const { name } = comparison.peer;
    const theirs = samples.get(comparison.peer);
    if (theirs.length === 0) return [job.name, time(ours), name, "not run", "", "", ""];
    return [job.name, time(ours), name, time(theirs), ...judge(comparison, best(ours), best(theirs))];
  });
}

function memoryRows({ job, samples }: Result): string[][] {
  const peak = Math.max(...samples.get(job.ours).map(({ peakBytes }) => peakBytes)) / 1e6;
  if (Number.isNaN(peak)) return [];
  if (job.peakMegabytes === undefined) return [[job.name, `${peak.toFixed(0)} MB`, "", ""]];
  return [[job.name, `${peak.toFixed(0)} MB`, `at most ${job.peakMegabytes} MB`, verdict(peak <= job.peakMegabytes)]];
}

function table(header: string[], rows: string[][]): string[] {
  if (rows.length === 0) return [];
  return [[header, header.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n")];
}

function machine(): string {
  const memory = `${Math.round(os.totalmem() / 2 ** 30)} GiB`;
  const system = `${os.type()} ${os.release()} ${os.arch()}`;
  return `${os.availableParallelism()} cores of ${os.cpus()[0]?.model}, ${memory}, ${system}, Node ${process.versions.node}.`;
}

/** The results as Markdown. */
export function report(results: Result[]): string {
  return [
    machine(),
    "Times are the best of the number of runs in brackets. Memory is the highest of all runs.",
    ...table(["Job", "restitch", "Peer", "Peer's time", "Ratio", "Target", "Result"], results.flatMap(speedRows)),
    ...table(["Job", "Peak resident memory", "Target", "Result"], results.flatMap(memoryRows)),
  ].join("\n\n");
}
