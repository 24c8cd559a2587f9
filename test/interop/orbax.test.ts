import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { counting, saveSafetensors } from "../support/checkpoints.ts";
import { describeTensors, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { pythonModule } from "./support/python.ts";

const env = { JAX_PLATFORMS: "cpu", XLA_FLAGS: "--xla_force_host_platform_device_count=4" };
const orbax = pythonModule("orbax_files.py", { overlay: "jax", env });
afterAll(orbax.close);

/** Gives the most shards that an array was restored into. */
async function expectRestored(source) {
  const [ours, theirs] = ["ours", "theirs"].map((name) => path.join(scratch(), name));
  await convert(source, ours, { to: "orbax", allow: ["untransposed"], sync: false });
  const shards = await orbax.call("round_trip", { ours, theirs });
  expect(await describeTensors(theirs)).toEqual(await describeTensors(source));
  expect((await open(theirs)).objects).toEqual((await open(source)).objects);
  return shards;
}

test("Orbax restores every kind of leaf on a mesh", async () => {
  expect(await expectRestored(fixture("orbax/leaves").source)).toBe(4);
});

test("Orbax restores a tensor from several chunks, of which the last is padded", async () => {
  const source = path.join(scratch(), "large.safetensors");
  await saveSafetensors(source, { "layers.0.weight": counting([2049, 4096]) });
  expect(await expectRestored(source)).toBe(2);
});
