// Damage that passes every checksum, in each format that can have it.
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { unpickle } from "../../src/encodings/pickle/read.ts";
import { entriesOf, lookup, reachableFrom } from "../../src/encodings/pickle/values.ts";
import { pickle } from "../../src/encodings/pickle/write.ts";
import { dcp as dcpFormat } from "../../src/formats/dcp/format.ts";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { pickleMetadata } from "../../src/formats/paddle/metadata.ts";
import { paddleFile } from "../../src/formats/paddle/write.ts";
import { convert, latest, verify } from "../../src/index.ts";
import { locate } from "../../src/storage/locate.ts";
import { cast, Tensor } from "../../src/tensor/tensor.ts";
import { counting, saveTorch, writeFiles, zeros } from "../support/checkpoints.ts";
import { copyOfFixture } from "../support/fixtures.ts";
import { editTorchFile } from "../support/torch-files.ts";
import { chunk, convertRefusal, floats, inScratch, kindsFound } from "./support.ts";

const filesIn = (folder, pattern) =>
  fs
    .readdirSync(folder, { recursive: true, encoding: "utf8" })
    .filter((name) => pattern.test(name))
    .sort()
    .map((name) => path.join(folder, name));

/** Gives each tensor of a dict whose key matches other values. */
function replaceIn(state, pattern, make = ({ shape, dtype }) => cast(counting(shape, 77), dtype)) {
  const entries = entriesOf(state);
  const keys = [...entries.keys()].filter((key) => pattern.test(String(key)));
  expect(keys).not.toEqual([]);
  for (const key of keys) entries.set(key, make(entries.get(key)));
}

const firstOf = (state) => [...entriesOf(state).values()][0];
const laterStep = (state) => replaceIn(firstOf(state), /^step$/, () => counting([], 77));
const empty = () => zeros([0]);
const halved = ({ shape, dtype }) => zeros(shape.with(0, shape[0] >> 1), dtype);
const halveFirst = (tensors) => tensors.splice(0, 1, halved(tensors[0]));

/** Replaces a rank's shard of a DTensor. */
const inShard = (make) => (dtensor) => {
  const holder = [...reachableFrom(dtensor)].find((it) => it instanceof Map && it.has("_local_tensor"));
  replaceIn(holder, /_local_tensor/, make);
  return dtensor;
};

async function expectNamed(source, kind, cause, refusalCause = cause) {
  const { findings } = await verify(source);
  expect(findings).toContainEqual(expect.objectContaining({ kind, reason: expect.stringMatching(cause) }));
  expect((await convertRefusal(source)).message).toMatch(refusalCause);
}

/** Each saves one rank's file again with other content, so that its checksums hold. */
const EDITS = [
  [
    "replicas",
    "megatron/torch-gpt2-tp2-plain-adam",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /final_layernorm.weight/),
    /replicas differ/,
  ],
  [
    "masters",
    "megatron/torch-dp2",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /linear_fc2.weight/),
    /master/,
  ],
  [
    "masters",
    "deepspeed/zero2_bf16_dp3",
    /model_states/,
    (it) => replaceIn(it.get("module"), /weight$/),
    /differs from the weight/,
  ],
  ["mixed-steps", "megatron/torch-tp2-pp2-dp2", /model_optim_rng/, (it) => it.set("iteration", 77), /77/],
  [
    "mixed-steps",
    "deepspeed/zero3_fp32_dp3",
    /optim_states/,
    (it) => laterStep(lookup(it, "optimizer_state_dict", "optimizer_state_dict", "state")),
    /77/,
  ],
  [
    "mixed-steps",
    "deepspeed/zero1_fp32_dp2",
    /optim_states/,
    (it) => laterStep(lookup(it, "optimizer_state_dict", "base_optimizer_state", "state")),
    /77/,
  ],
  ["mixed-steps", "per-rank/fsdp2-ws4-tied", /^optim_/, (it) => laterStep(it.get("state")), /77/],
  ["placeholder", "hf/bin-sharded", /\.bin$/, (it) => replaceIn(it, /weight$/, empty), /placeholder/],
  [
    "placeholder",
    "torch-save/lightning",
    /\.ckpt$/,
    (it) => replaceIn(it.get("state_dict"), /weight$/, empty),
    /placeholder/,
  ],
  [
    "unreadable",
    "megatron/torch-tp2-pp2-dp2",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /linear_fc1.weight/, halved),
    /one rank holds it as/,
  ],
  [
    "unreadable",
    "deepspeed/zero2_bf16_dp3",
    /optim_states/,
    (it) => halveFirst(lookup(it, "optimizer_state_dict", "single_partition_of_fp32_groups")),
    /rank 2's partition has shape \[65\]/,
  ],
  [
    "unreadable",
    "deepspeed/zero3_fp32_dp3",
    /optim_states/,
    (it) => halveFirst(lookup(it, "optimizer_state_dict", "fp32_flat_groups")),
    /rank 2's partition has shape \[67\]/,
  ],
  [
    "unreadable",
    "deepspeed/universal_from_zero2",
    /embed.weight.fp32/,
    (it) => replaceIn(it, /^param$/, halved),
    /should hold a tensor of shape \[13, 7\]/,
  ],
  [
    "unreadable",
    "per-rank/fsdp2-ws4-tied",
    /^model_.*_0/,
    (it) => replaceIn(it, /embed_tokens/, inShard(halved)),
    /rank 0 holds \[5, 16\]/,
  ],
  [
    "replicas",
    "per-rank/fsdp2-hsdp-groups",
    /^model_/,
    (it) => replaceIn(it, /embed_tokens/, inShard()),
    /replicas differ/,
  ],
  [
    "masters",
    "megatron/layerwise-dp2",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /linear_fc2.weight/),
    /master/,
  ],
  [
    "masters",
    "deepspeed/zero1_bf16_fp32_accum_dp2",
    /model_states/,
    (it) => replaceIn(it.get("module"), /weight$/),
    /differs from the weight/,
  ],
  [
    "masters",
    "deepspeed/universal_from_zero2",
    /embed.weight.fp32/,
    (it) => replaceIn(it, /^param$/),
    /differs from the weight/,
  ],
  [
    "mixed-steps",
    "per-rank/fsdp2-ws4-tied",
    /^extra_state/,
    (it) => entriesOf(it.get("lr_scheduler")).set("last_epoch", 77),
    /77/,
  ],
  [
    "unreadable",
    "deepspeed/zero2_bf16_dp3",
    /model_states/,
    (it) => replaceIn(it.get("frozen_param_fragments"), /weight$/, empty),
    /has shape \[0\]/,
  ],
  [
    "unreadable",
    "deepspeed/zero3_fp32_dp3",
    /model_states/,
    (it) => replaceIn(it.get("frozen_param_fragments"), /weight$/, empty),
    /has shape \[0\]/,
  ],
  [
    "unreadable",
    "deepspeed/universal_from_zero2",
    /embed.weight.fp32/,
    (it) => replaceIn(it, /^param$/, empty),
    /should hold a tensor of shape \[13, 7\]/,
  ],
];

test.each(EDITS)("%s: a file of %s that was saved again", async (kind, name, pattern, edit, cause) => {
  const source = copyOfFixture(name);
  await editTorchFile(fs.statSync(source).isFile() ? source : filesIn(source, pattern).at(-1), edit);
  await expectNamed(source, kind, cause);
});

// These placeholders also keep the reader from working out the layout, which is what `convert` reports.
test.each([
  [
    "megatron/torch-dp2",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /linear_fc1.weight/, empty),
    /optimizer state cannot be read/,
  ],
  [
    "megatron/hf-pair-qwen2",
    /model_optim_rng/,
    (it) => replaceIn(it.get("model"), /linear_fc2.weight/, empty),
    /not known how tensor parallelism cuts it/,
  ],
  ["per-rank/fsdp2-ws4-tied", /^model_/, (it) => replaceIn(it, /model.norm.weight/, empty), /cannot be matched/],
])("placeholder: on every rank of %s", async (name, pattern, edit, refusalCause) => {
  const source = copyOfFixture(name);
  for (const file of filesIn(source, pattern)) await editTorchFile(file, edit);
  await expectNamed(source, "placeholder", /placeholder/, refusalCause);
});

test("stage 3's own placeholders are no damage in a layout that cannot be read", async () => {
  const source = copyOfFixture("deepspeed/zero3_fp32_dp3");
  for (const file of filesIn(source, /model_states/)) await editTorchFile(file, (it) => it.set("mp_world_size", 2));
  await expect(verify(source)).rejects.toThrow("tensor parallelism");
});

test.each(["dcp/fsdp2-llama-adamw", "megatron/dist-tp2-pp2-dp-reshardable", "megatron/nemo2-llama", "paddle/splits"])(
  "coverage: the index of %s leaves out a chunk",
  async (name) => {
    const source = copyOfFixture(name);
    const [file] = filesIn(source, /\.metadata$/);
    const index = unpickle(fs.readFileSync(file));
    const tensors = [...lookup(index, "state_dict_metadata").values()];
    tensors
      .map((it) => lookup(it, "chunks") ?? it)
      .find(({ length }) => length > 1)
      .pop();
    fs.writeFileSync(file, pickle(index));
    await expectNamed(source, "coverage", /no stored piece covers/);
  },
);

/** Saves the DCP inside a checkpoint again, from one rank, with other values for the tensors that match. */
async function resaveDcp(source, pattern, make) {
  const folder = await locate(path.dirname(filesIn(source, /\.metadata$/)[0]));
  const { entries } = await dcpFormat.folder.read(folder, await folder.list(), {});
  const values = new Map(entries.map(({ name, value }) => [name, value]));
  replaceIn(values, pattern, make);
  const items = entries.map(({ name, path }) => {
    const value = values.get(name);
    return value instanceof Tensor ? { ...chunk(name, value), path } : { kind: "object", name, path, value };
  });
  const { file, index } = dcpDataFile(dataFileName(0), items);
  const saved = await writeFiles(inScratch("dcp"), [file, dcpIndexFile([index])]);
  for (const old of filesIn(source, /\.distcp$/)) fs.rmSync(old);
  fs.cpSync(saved, folder.path, { recursive: true });
}

test.each([
  ["placeholder", "dcp/fsdp2-llama-adamw", /^model.model.norm.weight$/, empty, /placeholder/],
  [
    "placeholder",
    "megatron/dist-dp2-fully-reshardable",
    /^decoder.final_layernorm.weight$/,
    empty,
    /placeholder|its weight \[0\]/,
  ],
  ["placeholder", "megatron/nemo2-llama", /final_layernorm.weight$/, empty, /placeholder/],
  ["masters", "megatron/dist-dp2-dp-reshardable", /^decoder.final_layernorm.weight$/, undefined, /master/],
])("%s: %s, saved again", async (kind, name, pattern, make, cause) => {
  const source = copyOfFixture(name);
  await resaveDcp(source, pattern, make);
  await expectNamed(source, kind, cause);
});

const [WEIGHT, MASTER, MOMENT] = [cast(floats(1, 2), "bfloat16"), floats(1, 3), floats(0, 0)];
const UNGATHERED = { "a.weight": empty(), "b.weight": counting([4, 4]) };
const DRIFTED = { model: { w: WEIGHT }, optimizer: { state: { w: { param: MASTER, exp_avg: MOMENT } } } };

test.each([
  ["placeholder", "a.safetensors", {}, UNGATHERED],
  ["placeholder", "a.pdparams", { allow: ["untransposed"] }, UNGATHERED],
  ["placeholder", "paddle", { to: "paddle", ranks: 2, allow: ["untransposed"] }, UNGATHERED],
  ["masters", "a.safetensors", {}, DRIFTED],
  ["masters", "dcp", { to: "dcp", ranks: 2 }, DRIFTED],
  [
    "masters",
    "a.pdparams",
    { allow: ["untransposed"] },
    { "fc.weight": WEIGHT, master_weights: { "fc.weight": MASTER } },
  ],
  [
    "masters",
    "paddle",
    { to: "paddle", ranks: 2, allow: ["untransposed"] },
    { "fc.weight": WEIGHT, "fc.weight.w_0": MASTER, "fc.weight.moment1_0": MOMENT },
  ],
])("%s: carried into %s with checks off", async (kind, name, options, state) => {
  const source = inScratch(name);
  await convert(await saveTorch(inScratch("a.pt"), state), source, { check: false, sync: false, ...options });
  await expectNamed(source, kind, kind === "masters" ? /master/ : /placeholder/);
});

test("mixed-steps: a Paddle rank's file from a later save", async () => {
  const parameters = Array.from({ length: 12 }, (_, index) => `p${index}`);
  const piece = (rank, offset, size, globalShape) => ({
    offset,
    size,
    globalShape,
    dtype: "float32",
    files: [`${rank}_0.distcp`],
  });
  // Each moment lies in rows over both ranks, and the powers of beta are dealt to them in turn.
  const stored = parameters.flatMap((name, index) => [
    { name: `${name}.moment1_0`, pieces: [0, 1].map((rank) => piece(rank, [rank], [1], [2])) },
    { name: `${name}.beta1_pow_acc_0`, pieces: [piece(index % 2, [0], [1], [1])] },
  ]);
  const metadata = { name: "0.metadata", segments: [pickleMetadata(stored.map((it) => ({ ...it, path: [it.name] })))] };
  const rankFile = (power, rank) => {
    const name = `${rank}_0.distcp`;
    const held = stored.filter(({ pieces }) => pieces.some(({ files }) => files.includes(name)));
    return { name, segments: paddleFile(new Map(held.map((it) => [it.name, floats(power)])), new Map()) };
  };
  const save = (...powers) => writeFiles(inScratch("paddle"), [metadata, ...powers.map(rankFile)]);
  expect(await kindsFound(await save(0.5, 0.5))).toEqual([]);
  await expectNamed(await save(0.5, 0.25), "mixed-steps", /mixed steps/);
});

test("per-rank FSDP files must agree on a parameter that each holds whole", async () => {
  const source = copyOfFixture("per-rank/fsdp2-ws4-tied");
  const files = filesIn(source, /^model_/);
  for (const file of files)
    await editTorchFile(file, (it) => it.set("gate.weight", counting([4], +(file === files[2]))));
  expect((await verify(source)).findings).toMatchObject([{ kind: "replicas", file: files[2] }]);
  expect((await convertRefusal(source)).message).toContain("replicas differ");
});

test.each([
  ["run-dir/two-iterations", /10.\.metadata$/],
  ["megatron/dist-dp2-dp-reshardable", /\.metadata$/],
  ["megatron/torch-tp2-pp2-dp2", /model_optim_rng/],
  ["deepspeed/zero3_fp32_dp3", /optim_states/],
])("the tracker of %s naming an unfinished step is damage", async (name, lastWritten) => {
  const run = copyOfFixture(name);
  const { path: step } = await latest(run);
  fs.rmSync(filesIn(run, lastWritten).at(-1));
  expect(await kindsFound(run)).toContain("tracker");
  expect((await latest(run)).skipped).toMatchObject([{ path: step }]);
  await convertRefusal(run);
});

test("verl's tracker naming an unfinished step is damage", async () => {
  const run = inScratch("run");
  fs.cpSync(copyOfFixture("per-rank/fsdp2-ws4-tied"), path.join(run, "global_step_2/actor"), { recursive: true });
  fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), "2");
  fs.rmSync(filesIn(run, /optim_/).at(-1));
  await expectNamed(run, "tracker", /unfinished/, /rank 3 of 4 is missing/);
});

test("a Universal tracker naming a step that is missing or unfinished is damage", async () => {
  const run = copyOfFixture("deepspeed/universal_from_zero2");
  const [file] = filesIn(run, /embed.weight.fp32/);
  fs.rmSync(file);
  expect((await verify(run)).findings).toMatchObject([{ kind: "unreadable", file }]);
  expect((await convertRefusal(run)).file).toBe(file);
  fs.writeFileSync(path.join(run, "latest_universal"), "global_step9_universal");
  await expectNamed(run, "unreadable", /global_step9_universal/);
});
