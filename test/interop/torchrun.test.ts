import { execFileSync } from "node:child_process";
import path from "node:path";
import { expect, it } from "vitest";
import { contentOf } from "../support/checkpoints.ts";
import { CLI, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { environment } from "./support/environment.ts";

/** torchrun's store listens on every interface, so it gets a network of its own that has only loopback. */
const ISOLATED = ["--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"];

it("converts over three ranks under torchrun", async () => {
  const [alone, shared] = ["alone", "shared"].map((name) => path.join(scratch(), name));
  const args = (output) => ["convert", fixture("dcp/fsdp2-llama-adamw").source, output, "--to", "dcp", "--ranks", "5"];
  restitch(...args(alone));
  const torchrun = [path.join(await environment("torch"), "bin", "python"), "-m", "torch.distributed.run"];
  const flags = "--nnodes 1 --nproc-per-node 3 --master-addr 127.0.0.1 --master-port 29611 --no-python".split(" ");
  const command = [...ISOLATED, ...torchrun, ...flags, process.execPath, CLI, ...args(shared), "--distributed"];
  const stdout = execFileSync("unshare", command, { encoding: "utf8", stdio: "pipe" });
  expect(stdout.match(/^Wrote/gm)).toHaveLength(3);
  expect(contentOf(shared)).toEqual(contentOf(alone));
});
