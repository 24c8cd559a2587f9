import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { convert, latest, open, prune, verify } from "../../src/index.ts";
import { flipBit, refusal } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const { source: scanned } = fixture("orbax/scanned");

async function written(options = {}) {
  const output = path.join(scratch(), "out");
  await convert(fixture("orbax/release-0.4.8-zarr3").source, output, { to: "orbax", sync: false, ...options });
  return output;
}

test("a run's uncommitted step is passed over, and prune removes no export", async () => {
  const run = scratch();
  for (const step of ["1", "2", "10", "12.orbax-checkpoint-tmp"])
    fs.cpSync(path.dirname(scanned), `${run}/${step}`, { recursive: true });
  fs.cpSync(scanned, `${run}/2/export`, { recursive: true });
  expect(await latest(run)).toMatchObject({ iteration: 10, skipped: [{ reason: expect.stringMatching(/commit/) }] });
  await prune(run, { keep: 1, check: false, sync: false });
  expect(fs.readdirSync(run).filter((name) => /^\d+$/.test(name))).toEqual(["10", "2"]);
});

test("Adam's moments follow a rule", async () => {
  const output = path.join(scratch(), "out.safetensors");
  const rules = [{ transpose: "params.decoder.logits_dense.kernel", to: "head" }];
  await convert(scanned, output, { rules, include: ["*logits_dense*"], sync: false });
  const found = Object.entries(await describeTensors(output)).map(([name, { shape }]) => `${name} ${shape}`);
  expect(found.sort()).toEqual(["opt_state.0.mu.head 20,8", "opt_state.0.nu.head 20,8", "params.head 20,8"]);
});

test("a flipped bit in OCDBT's manifest is found", async () => {
  const source = copyOfFixture("orbax/leaves");
  flipBit(`${source}/manifest.ocdbt`, 40);
  expect((await refusal(open(source))).message).toMatch(/manifest\.ocdbt.*checksum/);
});

test("missing and short chunks are named, and the folder can be replaced", async () => {
  const output = await written();
  const files = [`${output}/half_zero/0.0`, `${output}/small/0`];
  fs.rmSync(files[0]);
  fs.truncateSync(files[1], 4);
  expect((await verify(output)).findings.map(({ file }) => file).sort()).toEqual(files);
  await convert(await written({ include: ["small"] }), output, { to: "orbax", overwrite: true, sync: false });
  expect(Object.keys(await describeTensors(output))).toEqual(["small"]);
});

test("a key cannot lead outside the folder", async () => {
  const file = `${await written()}/_METADATA`;
  fs.writeFileSync(file, fs.readFileSync(file, "utf8").replace('"key":"small"', '"key":"../small"'));
  expect((await refusal(open(path.dirname(file)))).message).toMatch(/outside the checkpoint/);
});
