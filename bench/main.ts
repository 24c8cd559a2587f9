import fs from "node:fs";
import path from "node:path";
import { Command, InvalidArgumentError } from "commander";
import { CACHE } from "../test/interop/support/environment.ts";
import { stopPython } from "./harness/contenders.ts";
import type { Job } from "./harness/job.ts";
import { measure, type Result, type Settings } from "./harness/measure.ts";
import { report } from "./harness/report.ts";

const SUITES = new URL("suites/", import.meta.url);

/** Every job, under the name "suite: job". */
async function findJobs(): Promise<Map<string, Job>> {
  const jobs = new Map<string, Job>();
  for (const file of fs.readdirSync(SUITES).filter((name) => name.endsWith(".ts"))) {
    const suite = await import(new URL(file, SUITES).href);
    for (const job of suite.default) jobs.set(`${path.basename(file, ".ts")}: ${job.name}`, job);
  }
  return jobs;
}

const atLeast = (least: number) => (text: string) => {
  if (!/^\d+$/.test(text) || Number(text) < least) throw new InvalidArgumentError(`Give a whole number from ${least}.`);
  return Number(text);
};

const program = new Command("npm run bench --")
  .argument("[filters...]", "run only the jobs whose suite or name contains one of these")
  .option("--runs <n>", "runs of restitch and of quick peers", atLeast(1), 7)
  .option("--peer-runs <n>", "runs of slow Python peers, at most --runs", atLeast(0), 2)
  .option("--dir <folder>", "where inputs are kept and outputs written", path.join(CACHE, "bench"))
  .parse();
const settings = program.opts<Settings>();
settings.dir = path.resolve(settings.dir);

const jobs = await findJobs();
const filters = program.args.map((filter) => filter.toLowerCase());
const wanted = (name: string) => filters.length === 0 || filters.some((filter) => name.toLowerCase().includes(filter));
const chosen = [...jobs].filter(([name]) => wanted(name));
if (chosen.length === 0) program.error(`No job matches. The jobs are:\n${[...jobs.keys()].join("\n")}`);

fs.mkdirSync(settings.dir, { recursive: true });
const results: Result[] = [];
for (const [name, job] of chosen) {
  try {
    results.push(await measure(job, settings));
  } catch (error) {
    console.error(`${name} failed: ${error.message}`);
    process.exitCode = 1;
  }
}
await stopPython();
console.log(report(results));
