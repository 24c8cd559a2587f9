import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { lookup } from "../../src/encodings/pickle/values.ts";
import { convert, open } from "../../src/index.ts";
import { scalarTensor } from "../../src/state/scalars.ts";
import { counting, parseSafetensors, refusal, saveDcp } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensorsAmong, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { editTorchFile } from "../support/torch-files.ts";

const [STAGE1, STAGE2, STAGE3] = ["zero1_fp32_dp2", "zero2_bf16_dp3", "zero3_fp32_dp3"].map((it) => `deepspeed/${it}`);
const TRAINER = "deepspeed/trainer_zero3";
const MODEL_FILE = "mp_rank_00_model_states.pt";

const inTag = (run, name) => path.join(run, "global_step2", name);
const optimizerFile = (run, rank) => inTag(run, `zero_pp_rank_${rank}_mp_rank_00_optim_states.pt`);
const messageOf = async (source) => (await refusal(open(source))).message;

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return { output, ...(await convert(source, output, { sync: false, ...options })) };
}

describe("reading", () => {
  test("a tied head and a frozen matrix are weights, and have no optimizer state of their own", async () => {
    const names = Object.keys(await describeTensors(fixture(STAGE1).source));
    expect(names.filter((name) => /head|frozen\.weight/.test(name))).toEqual([
      "model.frozen.weight",
      "model.head.weight",
    ]);
  });

  test("a tie is found by its storage where shared_params does not record it", async () => {
    const run = copyOfFixture(STAGE2);
    await editTorchFile(inTag(run, MODEL_FILE), (saved) => saved.set("shared_params", new Map()));
    expectTensorsAmong(await describeTensors(run), fixture(STAGE2).tensors);
  });

  test("the flat groups of stage 3 form the optimizer's groups again", async () => {
    const { objects } = await open(fixture("deepspeed/zero3_bf16_dp2_subgroups").source);
    expect(objects.get("optimizer.param_groups.0.params")).toHaveLength(5);
    expect(objects.get("optimizer.param_groups.2.params")).toEqual(["gain"]);
    expect(objects.get("optimizer.param_groups.2.lr")).toBe(0.003);
  });

  test("a step is chosen by `latest`, by number, or by its folder", async () => {
    const run = copyOfFixture(STAGE1);
    fs.cpSync(inTag(fixture(STAGE3).source, ""), path.join(run, "global_step10"), { recursive: true });
    const noteOf = async (source, options = {}) => (await open(source, options)).objects.get("note");
    expect(await noteOf(run)).toBe("zero1_fp32_dp2");
    expect(await noteOf(run, { iteration: 10 })).toBe("zero3_fp32_dp3");
    expect(await noteOf(path.join(run, "global_step10"))).toBe("zero3_fp32_dp3");
    fs.writeFileSync(path.join(run, "latest"), "global_step11");
    expect(await messageOf(run)).toMatch(/names "global_step11", which is not there.*global_step10/);
  });

  test("a Trainer's folder gives its masters with its config, and its own weights once the tag folder is gone", async () => {
    const run = copyOfFixture(TRAINER);
    const { output } = await converted(run, { to: "hf" });
    const { tensors } = parseSafetensors(path.join(output, "model.safetensors"));
    expect(tensors["model.embed_tokens.weight"].dtype).toBe("F32");
    expect(tensors).not.toHaveProperty(["lm_head.weight"]);
    expect(readJson(path.join(output, "config.json"))).toMatchObject({ model_type: "llama", dtype: "float32" });
    fs.rmSync(inTag(run, ""), { recursive: true });
    expect((await open(run)).format).toBe("hf");
  });

  test("without optimizer files, stage 2 still has weights, and says that they are not the masters", async () => {
    const run = copyOfFixture(STAGE2);
    for (const name of fs.readdirSync(inTag(run, ""))) if (name.includes("optim")) fs.rmSync(inTag(run, name));
    expect(await messageOf(run)).toMatch(/ranks 0-2 of 3 are missing/);
    const { output, warnings } = await converted(run, { to: "torch", weightsOnly: true });
    expect((await describeTensors(output))["model.head.weight"].dtype).toBe("bfloat16");
    expect(warnings.join()).toMatch(/not their masters/);
  });

  test("ranks that are missing are named, and are found in another node's folder", async () => {
    const [run, other] = [copyOfFixture(STAGE3), scratch()];
    fs.mkdirSync(inTag(other, ""));
    for (const name of fs.readdirSync(inTag(run, "")))
      if (!name.includes("pp_rank_0")) fs.renameSync(inTag(run, name), inTag(other, name));
    expect(await messageOf(run)).toMatch(/ranks 1-2 of 3 are missing/);
    expect(await messageOf(other)).toMatch(/rank 0 of 3 is missing/);
    const { output } = await converted([other, run], { to: "torch" });
    expectTensorsAmong(await describeTensors(output), fixture(STAGE3).tensors);
  });

  test("each node's own copy of the model states may differ, but not in its parameters", async () => {
    const nodes = [1, 0].map((node) => {
      const run = copyOfFixture(STAGE1);
      fs.rmSync(optimizerFile(run, 1 - node));
      fs.writeFileSync(path.join(run, "trainer_state.json"), `{"is_world_process_zero": ${node === 0}}`);
      return run;
    });
    const editCopy = (change) => editTorchFile(inTag(nodes[0], MODEL_FILE), change);
    const replace = (name, value) => (saved) => saved.get("module").entries.set(name, value);
    await editTorchFile(inTag(nodes[1], MODEL_FILE), () => {});
    await editCopy((saved) => saved.set("shared_params", new Map()));
    await editCopy(replace("shift", counting([7])));
    const { output } = await converted(nodes, { to: "torch" });
    expectTensorsAmong(await describeTensors(output), fixture(STAGE1).tensors);
    await editCopy(replace("frozen.weight", counting([7, 7])));
    expect(await messageOf(nodes)).toMatch(/its step or its parameters differ/);
  });

  test("a rank from another step, or from a run of another size, is refused", async () => {
    const run = copyOfFixture(STAGE1);
    await editTorchFile(optimizerFile(run, 1), (saved) =>
      (lookup(saved, "optimizer_state_dict", "base_optimizer_state", "state", 0) as Map<string, unknown>).set(
        "step",
        scalarTensor(9),
      ),
    );
    expect(await messageOf(run)).toMatch(/rank 0 is at step 2, and that of rank 1 at 9/);
    fs.copyFileSync(optimizerFile(fixture(STAGE3).source, 1), optimizerFile(run, 1));
    expect(await messageOf(run)).toMatch(/pp_rank_1.*not one of 2 partitions/);
  });

  test.each([
    ["mp_rank_01_model_states.pt", "tensor parallelism"],
    ["layer_01-model_00-model_states.pt", "pipeline parallelism"],
    ["layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"],
    ["offloaded_tensors", "NVMe offload"],
  ])("a save with %s is refused for its %s", async (name, feature) => {
    const run = copyOfFixture(STAGE1);
    fs.writeFileSync(inTag(run, name), "");
    expect(await messageOf(run)).toContain(feature);
  });

  test("one rank of a tensor-parallel save is refused too", async () => {
    const run = copyOfFixture(STAGE1);
    await editTorchFile(inTag(run, MODEL_FILE), (saved) => saved.set("mp_world_size", 2));
    expect(await messageOf(run)).toContain("tensor parallelism");
  });

  test("a Universal Checkpoint shows its files when raw, and is refused if it lacks one", async () => {
    const run = copyOfFixture("deepspeed/universal_from_zero2");
    expect(await describeTensors(run, { raw: true })).toHaveProperty(["zero.gain.exp_avg.param"]);
    fs.rmSync(path.join(run, "global_step2_universal/zero/gain/exp_avg.pt"));
    expect(await messageOf(run)).toMatch(/gain: it has no exp_avg\.pt/);
  });
});

describe("writing", () => {
  test.each([STAGE1, "deepspeed/zero2_bf16_dp3_round_robin", "deepspeed/zero3_bf16_dp2_subgroups"])(
    "%s keeps every tensor and every option",
    async (name) => {
      const { source, tensors } = fixture(name);
      const { output } = await converted(source, { to: "deepspeed" });
      expectTensorsAmong(await describeTensors(output), tensors);
      expect((await open(output)).objects).toEqual((await open(source)).objects);
    },
  );

  test("a tie that a DCP stores twice gets one folder, and is not taken for a frozen weight", async () => {
    const { source, tensors } = fixture("per-rank/fsdp2-ws4-tied");
    const dcp = await converted(source, { to: "dcp" });
    const { output, files, warnings } = await converted(dcp.output, { to: "deepspeed" });
    expect(files.filter(({ name }) => name.includes("lm_head"))).toEqual([]);
    expect(warnings.join()).not.toMatch(/frozen|stage 3|lr_scheduler/);
    expectTensorsAmong(await describeTensors(output), tensors);
  });

  test("the limits of DeepSpeed's loader that apply are reported", async () => {
    const text = (await converted(fixture(STAGE1).source, { to: "deepspeed" })).warnings.join("\n");
    expect(text).toMatch(/frozen parameters or buffers \(2 here/);
    expect(text).toMatch(/same 3 parameter groups/);
    expect(text).toMatch(/first one's weight_decay, lr/);
    expect(text).toMatch(/group 2 first happens on 2 ranks/);
  });

  test("weights alone, and parameters at different steps, are refused", async () => {
    const attempt = async (source) => (await refusal(converted(source, { to: "deepspeed" }))).message;
    expect(await attempt(fixture("hf/llama-gqa").source)).toMatch(/no optimizer state/);
    const state = (step) => ({ step: scalarTensor(step), exp_avg: counting([2]), exp_avg_sq: counting([2]) });
    const uneven = await saveDcp(scratch(), {
      model: { a: counting([2]), b: counting([2]) },
      optimizer: { state: { a: state(1), b: state(2) }, param_groups: [{ params: ["a", "b"] }] },
    });
    expect(await attempt(uneven)).toMatch(/one step count/);
  });
});
