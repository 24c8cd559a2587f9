import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { restitch } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { pythonModule } from "./support/python.ts";

const TOLERANCE = 1e-4;

const python = pythonModule("zero.py");
afterAll(python.close);

function convert(source, to) {
  const output = path.join(scratch(), "output");
  restitch("convert", source, output, "--to", to, "--no-sync");
  return output;
}

/** Saves after three steps on 2 ranks, and gives the next three losses of that same run. */
async function begin(how, keywords) {
  const folder = scratch();
  return { folder, losses: await python.call(how, { folder, ...keywords }, { ranks: 2 }) };
}

const resume = (how, folder, keywords) => python.call(how, { folder, ...keywords }, { ranks: 3 });

function distance(losses, wanted) {
  expect([losses.length, wanted.length]).toEqual([3, 3]);
  return Math.max(...losses.map((loss, step) => Math.abs(loss - wanted[step])));
}

// Stage 3 resumes one group only: its loader gives every group the first one's options.
test.each([
  { from: 2, to: 3, groups: 1 },
  { from: 3, to: 1, groups: 2 },
  { from: 1, to: 2, groups: 2 },
])("a run under ZeRO stage $from on 2 ranks goes on under stage $to, and FSDP2, on 3", async ({ from, to, groups }) => {
  const { folder, losses } = await begin("begin_deepspeed", { stage: from, groups });
  const resumed = await resume("resume_deepspeed", convert(folder, "deepspeed"), { stage: to, groups });
  expect(resumed).toMatchObject({ step: 3, epoch: 7 });
  expect(distance(resumed.losses, losses)).toBeLessThan(TOLERANCE);
  expect(distance(await resume("resume_fsdp", convert(folder, "dcp"), { groups }), losses)).toBeLessThan(TOLERANCE);
});

test("with its moments zeroed, a resumed run begins with the same loss and then strays", async () => {
  const { folder, losses } = await begin("begin_deepspeed", { stage: 3, groups: 2 });
  const strayed = await resume("resume_fsdp", convert(folder, "dcp"), { groups: 2, zero_moments: true });
  expect(Math.abs(strayed[0] - losses[0])).toBeLessThan(TOLERANCE);
  expect(distance(strayed, losses)).toBeGreaterThan(100 * TOLERANCE);
});

test("a run under FSDP2 that saved a DCP goes on under DeepSpeed", async () => {
  const { folder, losses } = await begin("begin_fsdp", { layout: "dcp", groups: 2 });
  const resumed = await resume("resume_deepspeed", convert(folder, "deepspeed"), { stage: 2, groups: 2 });
  expect(distance(resumed.losses, losses)).toBeLessThan(TOLERANCE);
});

test.each([
  { layout: "fsdp1", groups: 1 },
  { layout: "fsdp2", groups: 2 },
])("a run that saved $layout files for each rank goes on under FSDP2 on more ranks", async ({ layout, groups }) => {
  const { folder, losses } = await begin("begin_fsdp", { layout, groups });
  expect(distance(await resume("resume_fsdp", convert(folder, "dcp"), { groups }), losses)).toBeLessThan(TOLERANCE);
});
