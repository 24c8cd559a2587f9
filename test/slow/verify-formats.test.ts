// The same damage, done to every format: as the frameworks write it, and as convert does.
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { openSnapshot } from "../../src/formats/open.ts";
import { convert, verify } from "../../src/index.ts";
import { locate } from "../../src/storage/locate.ts";
import { itemSize } from "../../src/tensor/dtype.ts";
import { convertRefusal, findElement, flipElement, inScratch, kindsFound } from "../checks/support.ts";
import { flipBit } from "../support/checkpoints.ts";
import { copyOfFixture, fixture, fixtureNames, sha256 } from "../support/fixtures.ts";

const SHIFTED = "megatron/dist-dp2-fully-reshardable-shifted";

test.each(fixtureNames().filter((name) => name !== SHIFTED))("%s is sound", async (name) => {
  const { findings } = await verify(fixture(name).source, { values: name !== "dcp/all-dtypes" });
  expect(findings).toEqual([]);
});

async function written(name, options, from = "hf/llama-gqa") {
  const destination = inScratch(name);
  await convert(fixture(from).source, destination, { sync: false, ...options });
  expect(await verify(destination)).toMatchObject({ findings: [] });
  return destination;
}

const copies = (...names) => names.map((name) => [name, async () => copyOfFixture(name)]);

const WITH_CHECKSUMS = [
  ...copies(
    "dcp/fsdp2-llama-adamw",
    "run-dir/release",
    "torch-save/lightning",
    "hf/bin-sharded",
    "megatron/dist-dp2-dp-reshardable",
    "megatron/torch-dp2",
    "megatron/nemo2-llama",
    "deepspeed/zero2_bf16_dp3",
    "deepspeed/zero3_fp32_dp3",
    "deepspeed/universal_from_zero2",
    "per-rank/fsdp2-ws4-tied",
    "megatron-fsdp/dp2",
    "torch-checkpointing/no-metadata",
  ),
  ["our safetensors", () => written("a.safetensors", {})],
  ["our torch", () => written("a.pt", {})],
  ["our hf", () => written("a", { to: "hf", maxShardSize: 4000 })],
  ["our dcp", () => written("a", { to: "dcp", ranks: 3 })],
  ["our paddle file", () => written("a.pdparams", { allow: ["untransposed"] })],
  ["our paddle folder", () => written("a", { to: "paddle", ranks: 2, allow: ["untransposed"] })],
  ["our megatron", () => written("a", { to: "megatron", tp: 2 }, "megatron/torch-dp2")],
  ["our megatron-torch", () => written("a", { to: "megatron-torch", tp: 2 }, "megatron/torch-dp2")],
  ["our peft", () => written("a", { to: "peft" }, "hf/peft-lora")],
  ["our deepspeed", () => written("a", { to: "deepspeed" }, "deepspeed/zero1_fp32_dp2")],
];
const WITHOUT_CHECKSUMS = [
  ...copies(
    "hf/llama-sharded",
    "torch-save/legacy",
    "paddle/splits",
    "dcp/safetensors-items",
    "torch-checkpointing/safetensors",
  ),
  ["our orbax", () => written("a", { to: "orbax", allow: ["untransposed"] })],
];

test.each(WITH_CHECKSUMS)("a flipped bit in %s is named with its tensor, region and file", async (_, make) => {
  const source = await make();
  const { tensor, file, piece } = await flipElement(source);
  const region = { offset: piece.offset, size: piece.size };
  expect((await verify(source)).findings).toContainEqual(
    expect.objectContaining({ kind: "checksum", tensor, file, region }),
  );
  expect((await convertRefusal(source)).code).toBe("damaged");
});

test.each(WITHOUT_CHECKSUMS)("%s says that its values cannot be checked", async (_, make) => {
  expect((await verify(await make())).unchecked.join()).toMatch(/bytes of tensors have no checksum/);
});

describe.each([...WITH_CHECKSUMS, ...WITHOUT_CHECKSUMS])("%s", (_, make) => {
  test("with a file cut short, and then without it", async () => {
    const source = await make();
    const { file, position } = await findElement(source);
    fs.truncateSync(file, position);
    expect((await verify(source)).findings).toContainEqual(expect.objectContaining({ kind: "unreadable", file }));
    expect((await convertRefusal(source)).code).toBe("damaged");
    if (file === source) return;
    fs.rmSync(file);
    const { findings } = await verify(source);
    expect(JSON.stringify(findings)).toContain(path.basename(file));
    await convertRefusal(source);
  });

  test("with a NaN", async () => {
    const source = await make();
    const { tensor, file, position, piece } = await findElement(source);
    const descriptor = fs.openSync(file, "r+");
    fs.writeSync(descriptor, Buffer.alloc(itemSize(piece.source.dtype), 0xff), 0, undefined, position);
    fs.closeSync(descriptor);
    const { findings } = await verify(source, { values: true });
    // Of replicas, the first is searched and the others are held to it.
    const named = findings.filter(({ kind }) => kind === "non-finite" || kind === "replicas");
    expect(named).toContainEqual(expect.objectContaining({ tensor, file }));
  });
});

test("every missing or damaged shard is reported, though the model does not open", async () => {
  const source = await written("a", { to: "hf", maxShardSize: 2000 });
  const shards = fs
    .readdirSync(source)
    .filter((name) => name.endsWith(".safetensors"))
    .map((name) => path.join(source, name));
  fs.rmSync(shards[0]);
  fs.rmSync(shards[1]);
  flipBit(shards[2], fs.statSync(shards[2]).size - 1);
  const { findings } = await verify(source);
  expect(new Set(findings.map(({ file }) => file))).toEqual(new Set(shards.slice(0, 3)));
});

describe("Orbax's OCDBT", () => {
  const NODE = "d/ce13f6a6a3486e96927a60dcd4f2d9c1";
  const cut = (file) => fs.truncateSync(file, 40);
  const flip = (file) => flipBit(file, 60);

  async function expectNamed(source, file) {
    expect(JSON.stringify((await verify(source)).findings)).toContain(path.basename(file));
    expect((await convertRefusal(source)).code).toBe("damaged");
  }

  test.each([
    ["_METADATA", "cut short", cut],
    ...["manifest.ocdbt", NODE].flatMap((name) => [
      [name, "cut short", cut],
      [name, "changed", flip],
      [name, "missing", fs.rmSync],
    ]),
  ])("with %s %s", async (name, _, damage) => {
    const source = copyOfFixture("orbax/scanned");
    damage(path.join(source, name));
    await expectNamed(source, name);
  });

  /** The file of a chunk, and where its zstd frame and the index after that lie. */
  async function findShard(source) {
    const { entries } = await openSnapshot(await locate(source));
    const shards = entries.flatMap(({ value }) => value?.pieces?.map((piece) => piece.source) ?? []);
    const { bytes, position, length } = shards.find((shard) => shard.bytes.address.path);
    return { file: bytes.name, position, end: position + length };
  }

  test.each([
    ["a data file cut short", ({ file, position }) => fs.truncateSync(file, position)],
    ["a data file missing", ({ file }) => fs.rmSync(file)],
    ["a zstd frame that cannot be decoded", ({ file, position }) => flipBit(file, position)],
    ["a shard's index changed", ({ file, end }) => flipBit(file, end - 10)],
  ])("with %s", async (_, damage) => {
    const source = copyOfFixture("orbax/release-0.4.8-zarr3");
    const shard = await findShard(source);
    damage(shard);
    await expectNamed(source, shard.file);
  });
});

describe("Megatron", () => {
  const step = (run) =>
    path.join(
      run,
      fs.readdirSync(run).find((name) => name.startsWith("iter_")),
    );

  test("masters that its own defect shifted are found", async () => {
    expect(await kindsFound(fixture(SHIFTED).source)).toEqual(["masters"]);
  });

  test("integrity.json is checked, and is not passed on to what is converted", async () => {
    const source = copyOfFixture("megatron/dist-dp2-dp-reshardable");
    const inStep = (name) => path.join(step(source), name);
    const files = Object.fromEntries(
      fs.readdirSync(step(source)).map((name) => [name, sha256(fs.readFileSync(inStep(name)))]),
    );
    fs.writeFileSync(inStep("integrity.json"), JSON.stringify({ algorithm: "sha256", files }));
    expect(await kindsFound(source)).toEqual([]);
    const output = inScratch("dcp");
    await convert(source, output, { to: "dcp", sync: false });
    expect(await kindsFound(output)).toEqual([]);

    fs.appendFileSync(inStep("metadata.json"), " ");
    expect((await verify(source)).findings).toMatchObject([{ kind: "checksum", file: inStep("metadata.json") }]);
    expect((await convertRefusal(source)).message).toContain("integrity.json");
  });
});

test("a DeepSpeed model file from another run disagrees with the masters", async () => {
  const source = copyOfFixture("deepspeed/zero2_bf16_dp3");
  const modelFile = (run) =>
    path.join(run, fs.readFileSync(path.join(run, "latest"), "utf8"), "mp_rank_00_model_states.pt");
  const { position, file } = await findElement(modelFile(source));
  flipBit(file, position + 1, 6);
  expect(await kindsFound(source)).toEqual(["checksum", "masters"]);
  expect((await convertRefusal(source)).message).toContain("differs from the weight in `module`");
});

test("DeepSpeed's tracker naming a step that is not there is damage", async () => {
  const source = copyOfFixture("deepspeed/zero2_bf16_dp3");
  fs.writeFileSync(path.join(source, "latest"), "global_step9");
  expect((await verify(source)).findings[0].reason).toContain("global_step9");
});
