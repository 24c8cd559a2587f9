import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import type { Contender, Input, Job, Sample } from "./job.ts";

export interface Settings {
  runs: number;
  peerRuns: number;
  dir: string;
}

export interface Result {
  job: Job;
  samples: Map<Contender, Sample[]>;
}

const remove = (target: string): void => fs.rmSync(target, { recursive: true, force: true });

async function prepare(input: Input, dir: string): Promise<string> {
  const folder = path.join(dir, input.name);
  if (fs.existsSync(folder)) return folder;
  console.error(`Making ${input.name} in ${folder}`);
  const partial = fs.mkdtempSync(`${folder}.partial-`);
  try {
    await input.make(partial);
    fs.renameSync(partial, folder);
  } finally {
    remove(partial);
  }
  return folder;
}

const readBuffer = Buffer.alloc(2 ** 20);

/** Reads a file or folder into the page cache, which a virtual machine may empty within minutes. */
function warm(target: string): void {
  if (fs.statSync(target).isDirectory()) {
    for (const entry of fs.readdirSync(target)) warm(path.join(target, entry));
    return;
  }
  const file = fs.openSync(target, "r");
  while (fs.readSync(file, readBuffer) > 0);
  fs.closeSync(file);
}

async function runOnce(job: Job, contender: Contender, folder: string, check: boolean): Promise<Sample> {
  const outputs = fs.mkdtempSync(path.join(path.dirname(folder), "output-"));
  const paths = { folder, source: path.join(folder, "checkpoint"), output: path.join(outputs, "output") };
  try {
    execFileSync("sync"); // or this run would pay for writing back the last one's pages
    warm(job.input.sparse ? path.join(paths.source, ".metadata") : paths.source);
    const sample = await contender.run(paths);
    if (check) await job.check(paths, sample);
    return sample;
  } finally {
    remove(outputs);
  }
}

/** Runs a job's contenders in turns, so that a slow spell of the machine falls on all of them. */
export async function measure(job: Job, { runs, peerRuns, dir }: Settings): Promise<Result> {
  const folder = await prepare(job.input, dir);
  const contenders = [job.ours, ...job.against.map(({ peer }) => peer)];
  const samples = new Map<Contender, Sample[]>(contenders.map((contender) => [contender, []]));
  try {
    for (let round = 0; round < Math.min(runs, job.maxRuns ?? runs); round++) {
      for (const [contender, taken] of samples) {
        if (contender.slow && contender !== job.ours && round >= peerRuns) continue;
        const sample = await runOnce(job, contender, folder, contender === job.ours && round === 0);
        console.error(`${job.name}: ${contender.name} ${sample.seconds.toFixed(3)} s`);
        taken.push(sample);
      }
    }
  } finally {
    await job.cleanUp?.();
    if (job.input.temporary) remove(folder);
  }
  return { job, samples };
}
