import path from "node:path";
import { expect, it } from "vitest";
import { contentOf } from "../support/checkpoints.ts";
import { CLI, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { FAMILIES, mpirun } from "./launch.ts";

it.each(FAMILIES)("converts over three ranks under %s", async (family) => {
  const [alone, shared] = ["alone", "shared"].map((name) => path.join(scratch(), name));
  const args = (output) => ["convert", fixture("dcp/fsdp2-llama-adamw").source, output, "--to", "dcp", "--ranks", 5];
  restitch(...args(alone));
  const { status, stdout } = await mpirun(family, 3, CLI, { args: [...args(shared), "--distributed"] });
  expect([status, stdout.match(/^Wrote/gm).length]).toEqual([0, 3]);
  expect(contentOf(shared)).toEqual(contentOf(alone));
});
