import os from "node:os";
import type { Comparison, Sample } from "./job.ts";
import type { Result } from "./measure.ts";

const best = (samples: Sample[]): number => Math.min(...samples.map(({ seconds }) => seconds));
const time = (samples: Sample[]): string => `${best(samples).toPrecision(3)} s (${samples.length})`;
const target = (text: string, met: boolean): string => (met ? `${text}: met` : `${text}: **missed**`);

/** The ratio and target cells. */
function judge({ atMost, speedup }: Comparison, ours: number, peer: number): string[] {
  if (speedup !== undefined) {
    return [`${(peer / ours).toFixed(1)}x as fast`, target(`${speedup}x`, peer / ours >= speedup)];
  }
  const ratio = `${(ours / peer).toFixed(2)}x the time`;
  return [ratio, atMost === undefined ? "" : target(`${atMost}x`, ours / peer <= atMost)];
}

function memory(samples: Sample[], limit: number | undefined): string {
  const peak = Math.max(...samples.map(({ peakBytes }) => peakBytes)) / 1e6;
  if (Number.isNaN(peak)) return "";
  const megabytes = `${peak.toFixed(0)} MB`;
  return limit === undefined ? megabytes : `${megabytes} (${target(String(limit), peak <= limit)})`;
}

/** A row for each peer. Only the first names the job. */
function rows({ job, samples }: Result): string[][] {
  const ours = samples.get(job.ours);
  const lead = [job.name, time(ours), memory(ours, job.peakMegabytes)];
  if (job.against.length === 0) return [[...lead, "", "", "", ""]];
  return job.against.map((comparison, index) => {
    const theirs = samples.get(comparison.peer);
    const against =
      theirs.length === 0 ? ["not run", "", ""] : [time(theirs), ...judge(comparison, best(ours), best(theirs))];
    return [...(index === 0 ? lead : ["", "", ""]), comparison.peer.name, ...against];
  });
}

function table(header: string[], body: string[][]): string {
  return [header, header.map(() => "---"), ...body].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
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
    table(["Job", "restitch", "Memory (target)", "Peer", "Peer's time", "Ratio", "Target"], results.flatMap(rows)),
  ].join("\n\n");
}
