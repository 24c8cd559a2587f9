// The long fuzzing run: npm run fuzz -- [--seconds 120] [--seed 0] [--count N] [--only REGEX]
// Trials run in a child process with a small heap, so that a hang or a crash is a finding like any other.
import { fork } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

const HEAP_MB = 512;
const TRIAL_MS = 20_000;

const { values: flags } = parseArgs({
  options: {
    seconds: { type: "string", default: "120" },
    seed: { type: "string", default: "0" },
    count: { type: "string", default: "Infinity" },
    only: { type: "string", default: "." },
    folder: { type: "string" },
  },
});

async function work(folder) {
  const trial = (await import("./trial.ts")).trialsIn(folder, new RegExp(flags.only));
  process.on("message", (seed) =>
    trial(seed).then(
      (outcome) => process.send({ outcome }),
      (error) => process.send({ outcome: "failed", stack: `${error.message}\n${error.stack}` }),
    ),
  );
  process.send({});
}

async function startWorker() {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-fuzz-"));
  const execArgv = [...process.execArgv, `--max-old-space-size=${HEAP_MB}`];
  const child = fork(fileURLToPath(import.meta.url), ["--folder", folder, "--only", flags.only], {
    execArgv,
    stdio: "ignore",
  });
  let answer;
  child.on("message", (message) => answer(message));
  child.on("exit", (_, signal) => {
    fs.rmSync(folder, { recursive: true, force: true });
    answer?.({ outcome: signal === "SIGKILL" ? "hung" : "crashed" });
  });
  const next = () =>
    new Promise((resolve) => {
      answer = resolve;
    });
  await next();
  return {
    child,
    async run(seed) {
      const timer = setTimeout(() => child.kill("SIGKILL"), TRIAL_MS);
      child.send(seed);
      return next().finally(() => clearTimeout(timer));
    },
  };
}

async function supervise() {
  const counts = { accepted: 0, refused: 0, failed: 0, hung: 0, crashed: 0 };
  const places = new Set();
  const [first, deadline] = [Number(flags.seed), Date.now() + 1000 * Number(flags.seconds)];
  let worker = await startWorker();
  let seed = first;
  for (; seed < first + Number(flags.count) && Date.now() < deadline; seed++) {
    const { outcome, stack } = await worker.run(seed);
    counts[outcome]++;
    if (outcome === "hung" || outcome === "crashed") {
      console.log(`seed ${seed} ${outcome}`);
      worker = await startWorker();
    }
    const frames = stack?.split("\n").filter((line) => /^\s+at /.test(line));
    if (!frames || places.has(frames.slice(0, 2).join())) continue;
    places.add(frames.slice(0, 2).join());
    console.log([stack.split("\n")[0], ...frames.slice(0, 4)].join("\n"));
  }
  worker.child.kill();
  await once(worker.child, "exit");
  console.log(`seeds ${first} to ${seed - 1}:`, counts);
  process.exitCode = counts.failed + counts.hung + counts.crashed > 0 ? 1 : 0;
}

await (flags.folder ? work(flags.folder) : supervise());
