// The package as a user gets it: installed outside the checkout, with none of its development tools.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { sparseSafetensors } from "../support/checkpoints.ts";
import { expectTensors, fixture } from "../support/fixtures.ts";
import { CHECKOUT, copyRepository } from "./repository.ts";

const root = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-package-"));
const repository = path.join(root, "repository");

const run = (cwd, command, ...args) => execFileSync(command, args, { cwd, encoding: "utf8", stdio: "pipe" });

/** Loaded first, it records the checksums that workers send back, and the WebAssembly instances that are made. */
const WITNESS = `
const threads = require("node:worker_threads");
const seen = { checksumsFromWorkers: 0, instances: 0 };
const { emit } = threads.Worker.prototype;
threads.Worker.prototype.emit = function (event, reply) {
  if (event === "message") seen.checksumsFromWorkers += reply?.outcome?.crcs.length ?? 0;
  return emit.apply(this, arguments);
};
WebAssembly.Instance = class extends WebAssembly.Instance {
  constructor(...args) {
    super(...args);
    seen.instances++;
  }
};
process.on("exit", () => require("node:fs").writeFileSync("seen.json", JSON.stringify(seen)));
`;

beforeAll(() => copyRepository(repository));

afterAll(() => fs.rmSync(root, { recursive: true, force: true }));

function packed() {
  run(repository, "npm", "ci", "--ignore-scripts", "--no-audit", "--prefer-offline");
  run(repository, "npm", "pack", "--pack-destination", root);
  return path.join(
    root,
    fs.readdirSync(root).find((name) => name.endsWith(".tgz")),
  );
}

describe.each([
  ["npm pack", packed],
  ["a git URL", () => `git+file://${repository}`],
])("installed from %s", (_, specifier) => {
  let project;

  beforeAll(() => {
    project = fs.mkdtempSync(path.join(root, "project-"));
    fs.writeFileSync(path.join(project, "package.json"), JSON.stringify({ private: true, type: "module" }));
    fs.writeFileSync(path.join(project, "witness.cjs"), WITNESS);
    run(project, "npm", "install", "--no-audit", "--no-fund", "--prefer-offline", specifier());
    sparseSafetensors(path.join(project, "large.safetensors"), { w: 2 ** 28 });
  });

  /** Runs a conversion of the large file, to torch, which computes checksums. */
  function expectThreadsAndKernels(...args) {
    run(project, process.execPath, "--require", "./witness.cjs", ...args);
    const seen = JSON.parse(fs.readFileSync(path.join(project, "seen.json"), "utf8"));
    expect(seen.checksumsFromWorkers).toBeGreaterThan(0);
    expect(seen.instances).toBeGreaterThan(0);
    expect(fs.statSync(path.join(project, "large.pt")).size).toBeGreaterThan(2 ** 28);
    fs.rmSync(path.join(project, "large.pt"));
  }

  test.each(["dcp/fsdp2-tp-llama", "dcp/zstd"])("the command converts %s", (name) => {
    const { source, tensors } = fixture(name);
    const restitch = (...args) => run(project, "node_modules/.bin/restitch", ...args);
    restitch("convert", source, "out.safetensors", "--overwrite");
    expectTensors(JSON.parse(restitch("inspect", "out.safetensors", "--json", "--hash")).tensors, tensors);
  });

  test("the command writes the HTML page", () => {
    run(project, "node_modules/.bin/restitch", "inspect", "large.safetensors", "--html", "report.html");
    expect(fs.readFileSync(path.join(project, "report.html"), "utf8")).toMatch(/<style>.*\.cell.*<script>.*canvas/s);
  });

  test("the command uses worker threads and WebAssembly", () => {
    const command = "convert large.safetensors large.pt --threads 2 --memory 256KiB --no-sync";
    expectThreadsAndKernels("node_modules/.bin/restitch", ...command.split(" "));
  });

  test("so does the library", () => {
    const program = `
      import { convert, open } from "restitch";
      await convert("large.safetensors", "large.pt", { threads: 2, memory: 2 ** 18, sync: false });
      const { data } = await (await open("large.pt")).tensor("w").slice([-3]).read();
      if (data.join() !== "0,0,0") process.exit(1);`;
    expectThreadsAndKernels("--input-type=module", "--eval", program);
  });

  test("its types are complete", () => {
    const program = `
      import { open, type TensorData } from "restitch";
      export const data: TensorData = await (await open("x")).tensor("w").read();
      // @ts-expect-error
      await open(1);`;
    fs.writeFileSync(path.join(project, "use.ts"), program);
    const types = ["--typeRoots", path.join(CHECKOUT, "node_modules/@types"), "--types", "node"];
    const flags = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2023", ...types];
    expect(run(project, path.join(CHECKOUT, "node_modules/.bin/tsc"), ...flags, "use.ts")).toBe("");
  });
});

test("a global install from a git URL gives the command and its dependencies", () => {
  const prefix = path.join(root, "global");
  run(
    root,
    "npm",
    "install",
    "--global",
    "--prefix",
    prefix,
    "--no-audit",
    "--prefer-offline",
    `git+file://${repository}`,
  );
  const { source, tensors } = fixture("dcp/zstd");
  const restitch = path.join(prefix, "bin/restitch");
  expectTensors(JSON.parse(run(root, restitch, "inspect", source, "--json", "--hash")).tensors, tensors);
  run(path.join(prefix, "lib/node_modules/restitch"), "node", "--eval", 'require("@aws-sdk/client-s3")');
});
