import { execFileSync } from "node:child_process";
import path from "node:path";
import { expect, it } from "vitest";
import { contentOf } from "../support/checkpoints.ts";
import { CLI, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { torchrunOf } from "../support/launchers.ts";
import { scratch } from "../support/scratch.ts";
import { environment } from "./support/environment.ts";

it("converts over three ranks under torchrun", async () => {
  const [alone, shared] = ["alone", "shared"].map((name) => path.join(scratch(), name));
  const args = (output) => ["convert", fixture("dcp/fsdp2-llama-adamw").source, output, "--to", "dcp", "--ranks", "5"];
  restitch(...args(alone));
  const [launcher, ...flags] = [...torchrunOf(await environment("torch")), "--nproc-per-node", "3", "--no-python"];
  const command = [...flags, process.execPath, CLI, ...args(shared), "--distributed"];
  const stdout = execFileSync(launcher, command, { encoding: "utf8", stdio: "pipe" });
  expect(stdout.match(/^Wrote/gm)).toHaveLength(3);
  expect(contentOf(shared)).toEqual(contentOf(alone));
});
