import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { judgeStep } from "../../src/checks/judge.ts";
import { instance, PyGlobal, tuple } from "../../src/encodings/pickle/values.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { convert, open } from "../../src/index.ts";
import { inspect } from "../../src/operations/inspect.ts";
import { locate } from "../../src/storage/locate.ts";
import { cast } from "../../src/tensor/tensor.ts";
import { counting, refusal, saveTorch, tensorOf, zeros } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensorsAmong, fixture, pick } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const real = (name) => fixture(`megatron/${name}`);
const isWeight = (name) => !name.startsWith("optimizer.");
const valuesOf = async (checkpoint, name) => [...(await (await open(checkpoint)).tensor(name).read()).data];

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return { output, ...(await convert(source, output, { ...options, sync: false })) };
}

/** Rewrites one file of a run's step 2. */
async function edit(run, file, change) {
  const target = path.join(run, "iter_0000002", file);
  const state = await readTorchFile(await (await locate(target)).open());
  change(state);
  fs.renameSync(await saveTorch(`${target}.new`, state), target);
}

/** A release of per-rank files with no `args`, from each folder's model. */
async function release(models) {
  const run = scratch();
  for (const [folder, model] of Object.entries(models))
    await saveTorch(path.join(run, "release", folder, "model_optim_rng.pt"), { model });
  fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), "release");
  return run;
}

describe("writes", () => {
  test.each([
    ["dist-tp2-pp2-dp-reshardable", { to: "megatron", tp: 4, pp: 1 }],
    ["dist-v012-tp2-dp2-model-space", { to: "megatron-torch", tp: 4, pp: 2, spec: "te" }],
    ["torch-tp2-pp2-dp2", { to: "megatron-torch", tp: 1, pp: 4, spec: "local" }],
    ["torch-dp2", { to: "megatron-torch", tp: 2, pp: 2 }],
    ["torch-gpt2-tp2-plain-adam", { to: "megatron-torch", tp: 4, pp: 2 }],
    ["torch-moe-ep2", { to: "megatron-torch", tp: 2, ep: 4 }],
    ["torch-moe-ep2", { to: "megatron", ep: 1 }],
    ["dist-muon-dp2", { to: "megatron-torch", tp: 2, dp: 3 }],
    ["torch-v05-legacy-dp3", { to: "megatron", pp: 2 }],
    ["nemo2-llama", { to: "megatron", tp: 2, pp: 2 }],
  ])("%s as %j", async (name, options) => {
    const { source, tensors } = real(name);
    const { output } = await converted(source, options);
    expectTensorsAmong(await describeTensors(output), tensors);
    const args = (await open(output)).get("args");
    expect(args).toMatchObject({ ckpt_format: options.to === "megatron" ? "torch_dist" : "torch" });
    if ("tp" in options) expect(args).toMatchObject({ tensor_model_parallel_size: options.tp });
  });

  test.each([
    ["torch-dp2", { dp: 3 }, "torch-dp3-same-state"],
    ["layerwise-dp2", { dp: 3 }, "layerwise-dp3-same-state"],
    ["torch-pp2-vpp2-tied", {}, "torch-pp2-vpp2-tied"],
    ["torch-moe-ep2", {}, "torch-moe-ep2"],
  ])("%s, through torch_dist and with %j, as Megatron wrote %s", async (name, options, twin) => {
    const middle = await converted(real(name).source, { to: "megatron" });
    const { output } = await converted(middle.output, { to: "megatron-torch", ...options });
    const stored = async (run) =>
      pick(await describeTensors(run, { raw: true }), (key) => !key.includes(".rng_state."));
    expect(await stored(output)).toEqual(await stored(real(twin).source));
  });

  test("the step, the scheduler and the data position, and generators only for the same ranks", async () => {
    const { source } = real("torch-tp2-pp2-dp2");
    const [same, other] = [
      await converted(source, { to: "megatron", dp: 4 }),
      await converted(source, { to: "megatron", tp: 1 }),
    ];
    const [before, after] = [await open(source), await open(other.output)];
    for (const name of ["iteration", "opt_param_scheduler", "optimizer.step", "args.consumed_train_samples"])
      expect(after.get(name)).toEqual(before.get(name));
    expect(same.omitted).toEqual([]);
    expect(same.warnings.join()).not.toContain("--no-load-rng");
    expect(other.omitted.map(({ name }) => name)).toContain("rng_state.tp1_pp1");
    expect(other.warnings.join()).toContain("--no-load-rng");
  });

  test("the flags that the new layout needs, and those that it must go without", async () => {
    const flagsFor = async (source, options) =>
      (await converted(source, { to: "megatron-torch", ...options })).warnings.at(-1);
    const interleaved = real("torch-pp2-vpp2-tied").source;
    expect(await flagsFor(interleaved, {})).toMatch(/ --num-virtual-stages-per-pipeline-rank 2 [^(]*$/);
    expect(await flagsFor(interleaved, { pp: 1 })).toMatch(/\(and without --num-virtual-stages-per-pipeline-rank\)$/);
    expect(await flagsFor(real("dist-moe-ep2").source, { ep: 1 })).toMatch(
      /--expert-model-parallel-size 1 .*\(and without --moe-grouped-gemm\)$/,
    );
  });

  test("the remainders of masters as they were, and never as weights", async () => {
    const name = "embedding.word_embeddings.weight";
    const run = copyOfFixture("megatron/torch-dp2");
    await edit(run, "mp_rank_00/model_optim_rng.pt", (state) =>
      state.get("args").state.set("use_precision_aware_optimizer", true),
    );
    await edit(run, "mp_rank_00/distrib_optim.pt", (state) => {
      const [arrays] = state.get(0).values();
      arrays.set(
        "param",
        tensorOf(new Int16Array(arrays.get("param").count).fill(-3), arrays.get("param").shape, "int16"),
      );
    });
    const again = await converted(run, { to: "megatron", tp: 2 });
    expect(again.warnings.join()).toContain("only the lengths");
    expect(await valuesOf(again.output, `optimizer.state.${name}.param_remainder`)).toEqual(Array(48 * 12).fill(-3));
    const { output } = await converted(run, { to: "dcp", names: "transformers" });
    const exported = await converted(run, { to: "hf" });
    expect(await valuesOf(output, "model.model.norm.weight")).toEqual(
      await valuesOf(exported.output, "model.norm.weight"),
    );
  });

  test("weights alone as a release that keeps its args", async () => {
    const { source, tensors } = real("dist-dp2-fully-reshardable-shifted");
    const { output } = await converted(source, { to: "megatron-torch", tp: 2, weightsOnly: true });
    const checkpoint = await open(output);
    expect(checkpoint.iteration).toBe("release");
    expect(checkpoint.get("args")).toMatchObject({ num_attention_heads: 8, consumed_train_samples: 0 });
    expect(Object.keys(await describeTensors(output))).toHaveLength(Object.keys(pick(tensors, isWeight)).length);
    expectTensorsAmong(await describeTensors(output), pick(tensors, isWeight));
  });

  test("more vocabulary rows, with a warning, only where the TP does not divide them", async () => {
    const name = "embedding.word_embeddings.weight";
    const source = await release({ mp_rank_00: { [name]: counting([10, 1], 1) } });
    expect(await valuesOf((await converted(source, { to: "megatron-torch", tp: 5 })).output, name)).toHaveLength(10);
    const { output, warnings } = await converted(source, { to: "megatron-torch", tp: 3 });
    expect(await valuesOf(output, name)).toEqual([...(await valuesOf(source, name)), ...Array(374).fill(0)]);
    expect(warnings.join()).toMatch(/padded to 384.*loss will change/);
  });

  test("another framework's Adam as a distributed optimizer", async () => {
    const name = "embedding.word_embeddings.weight";
    const state = {
      step: tensorOf(Float32Array.of(7), []),
      exp_avg: counting([3, 2], 10),
      exp_avg_sq: counting([3, 2], 20),
    };
    const source = await saveTorch(path.join(scratch(), "state.pt"), {
      model: { [name]: counting([3, 2]) },
      optimizer: { state: { [name]: state }, param_groups: [{ params: [name], lr: 0.5, betas: tuple(0.9, 0.99) }] },
      args: instance(new PyGlobal("argparse", "Namespace"), { make_vocab_size_divisible_by: 2 }),
    });
    const { output, warnings } = await converted(source, { to: "megatron-torch", tp: 2, allow: ["unloadable"] });
    expect((await open(output)).iteration).toBe(7);
    expect(await valuesOf(output, `optimizer.state.${name}.exp_avg`)).toEqual([10, 11, 12, 13, 14, 15, 0, 0]);
    expect(warnings.join()).toContain("--use-distributed-optimizer --lr 0.5");
    const { message } = await refusal(converted(source, { to: "megatron-torch" }));
    expect(message).toMatch(/float32 model's distrib_optim.pt.*bfloat16.*unloadable/);
  });

  test("FP8 weights' state in buffers of their own, of which only the lengths can be checked", async () => {
    const source = copyOfFixture("megatron/torch-dp2");
    await edit(source, "mp_rank_00/model_optim_rng.pt", (state) =>
      state.get("args").state.set("fp8_param_gather", true),
    );
    const { output } = await converted(source, { to: "megatron-torch", tp: 2 });
    expect([...(await open(output, { raw: true })).tensors.keys()]).toContain(
      "mp_rank_01.distrib_optim.1.(torch.uint8, torch.float32).exp_avg",
    );
    expect((await open(output)).warnings.join()).toContain("only the lengths");
    expectTensorsAmong(await describeTensors(output), real("torch-dp2").tensors);
  });
});

describe("refuses to write", () => {
  test.each([
    ["torch-dp2", { tp: 3 }, "`tp` 1, 2, 4"],
    ["torch-dp2", { tp: 8 }, "`tp` 1, 2, 4"],
    ["torch-tp2-pp2-dp2", { pp: 3 }, "`pp` 1, 2, 4"],
    ["torch-tp2-pp2-dp2", { vpp: 3 }, "`vpp` 1, 2"],
    ["torch-dp2", { vpp: 2 }, "`pp` above 1"],
    ["torch-dp2", { ep: 2 }, "0 experts"],
    ["torch-moe-ep2", { ep: 3 }, "`ep` 1, 2, 4"],
    ["torch-moe-ep2", { dp: 3 }, "`dp` 2, 4, 6"],
    ["torch-dp2", { spec: "apex" }, "te or local"],
    ["torch-dp2", { dtype: "float16" }, "`weightsOnly`"],
    ["torch-dp2", { exclude: ["*layers.1.mlp.linear_fc2*"] }, "1 layers or experts lack it"],
    ["torch-dp2", { exclude: ["*final_layernorm.weight.exp_avg"] }, "has no exp_avg"],
  ])("%s with %j", async (name, options, message) => {
    expect((await refusal(converted(real(name).source, { to: "megatron", ...options }))).message).toContain(message);
  });

  test("weights that do not have Megatron's names", async () => {
    const source = await saveTorch(path.join(scratch(), "model.pt"), { "conv.weight": counting([2]) });
    expect((await refusal(converted(source, { to: "megatron" }))).message).toMatch(/conv\.weight|family/);
  });
});

describe("reads", () => {
  test("grouped experts under global numbers, in numeric order", async () => {
    const experts = (first) =>
      Object.fromEntries([
        ["embedding.word_embeddings.weight", counting([2, 1])],
        ...Array.from({ length: 12 }, (_, at) => [
          `decoder.layers.0.mlp.experts.linear_fc1.weight${at}`,
          counting([1, 1], first + at),
        ]),
      ]);
    const run = await release({ mp_rank_00_000: experts(0), mp_rank_00_001: experts(12) });
    const names = [...(await open(run)).tensors.keys()].slice(1);
    expect(names).toEqual(
      Array.from({ length: 24 }, (_, at) => `decoder.layers.0.mlp.experts.local_experts.${at}.linear_fc1.weight`),
    );
    for (const at of [2, 10, 23]) expect(await valuesOf(run, names[at])).toEqual([at]);
  });

  test("uneven stages by a running count of their layers", async () => {
    const norm = (layer) => `decoder.layers.${layer}.input_layernorm.weight`;
    const run = await release({
      mp_rank_00_000: { [norm(0)]: counting([1], 0) },
      mp_rank_00_001: { [norm(0)]: counting([1], 1), [norm(1)]: counting([1], 2) },
    });
    expect(await valuesOf(run, norm(2))).toEqual([2]);
  });

  test("weights whose `_extra_state` is missing", async () => {
    const source = copyOfFixture("megatron/torch-dp2");
    await edit(source, "mp_rank_00/model_optim_rng.pt", (state) => {
      expect(state.get("model").entries.delete("decoder.layers.0.mlp.linear_fc1._extra_state")).toBe(true);
    });
    expectTensorsAmong(await describeTensors(source), real("torch-dp2").tensors);
  });

  test("rank folders that lie on two nodes", async () => {
    const [run, other] = [copyOfFixture("megatron/torch-tp2-pp2-dp2"), scratch()];
    fs.mkdirSync(path.join(other, "iter_0000002"));
    for (const folder of ["iter_0000002/mp_rank_00_001", "iter_0000002/mp_rank_01_001"])
      fs.renameSync(path.join(run, folder), path.join(other, folder));
    const { output } = await converted([other, run], { to: "megatron" });
    expectTensorsAmong(await describeTensors(output), real("torch-tp2-pp2-dp2").tensors);
  });

  test("a float32 weight as its own master", async () => {
    const run = copyOfFixture("megatron/torch-gpt2-tp2-plain-adam");
    for (const folder of ["mp_rank_00", "mp_rank_01"]) {
      await edit(run, `${folder}/model_optim_rng.pt`, (state) => {
        const { entries } = state.get("model");
        for (const [name, value] of entries) if (value) entries.set(name, cast(value, "float32"));
        state.set("optimizer", state.get("optimizer").get("optimizer"));
      });
    }
    const tensors = await describeTensors(run);
    const name = "decoder.layers.1.mlp.linear_fc1.weight";
    expect(tensors[name].dtype).toBe("float32");
    expect(tensors[`optimizer.state.${name}.param`]).toEqual(tensors[name]);
  });

  test("NeMo's config as args, from the root or from weights/", async () => {
    const { source } = real("nemo2-llama");
    for (const folder of [source, path.join(source, "weights")]) {
      expect((await open(folder)).get("args")).toMatchObject({
        swiglu: true,
        norm_epsilon: 1e-5,
        group_query_attention: true,
        untie_embeddings_and_output_weights: true,
        max_position_embeddings: 16,
        vocab_size: 45,
      });
    }
  });
});

describe("refuses to read", () => {
  test("a tensor that may be fused, and has no rule", async () => {
    const model = { "decoder.layers.0.mixer.in_proj.weight": zeros([4, 2]) };
    const error = await refusal(open(await release({ mp_rank_00: model, mp_rank_01: model })));
    expect(error).toMatchObject({ code: "unsupported", tensor: "decoder.layers.0.mixer.in_proj.weight" });
  });

  test("a run with a rank missing, or a rank from another step", async () => {
    const run = copyOfFixture("megatron/torch-tp2-pp2-dp2");
    await edit(run, "mp_rank_01_000/model_optim_rng.pt", (state) => state.set("iteration", 3));
    expect((await refusal(open(run))).message).toContain("iteration 3");
    fs.rmSync(path.join(run, "iter_0000002/mp_rank_01_001"), { recursive: true });
    expect((await refusal(open(run))).message).toContain("lacks mp_rank_01_001");
  });

  /** Only jobs that need the optimizer state fail. */
  async function expectOptimizerRefused(run, message) {
    const snapshot = await openSnapshot(await locate(run));
    expect((await inspect(snapshot, [], {})).parameters).toBeGreaterThan(0);
    expect((await refusal(inspect(snapshot, [], { hash: true }))).message).toMatch(message);
    expect((await refusal((await open(run)).readAll())).message).toMatch(message);
    expect((await refusal(converted(run, { to: "megatron" }))).message).toMatch(message);
    await converted(run, { to: "megatron", weightsOnly: true });
  }

  test("state that Megatron stored shifted", () =>
    expectOptimizerRefused(real("dist-dp2-fully-reshardable-shifted").source, /\.weight".*optimizer state is shifted/));

  test("state in another order, whose lengths still agree", async () => {
    const run = copyOfFixture("megatron/torch-dp2");
    const [one, other] = [0, 1].map((layer) => `decoder.layers.${layer}.mlp.linear_fc2.weight`);
    await edit(run, "mp_rank_00/model_optim_rng.pt", (state) => {
      const { entries } = state.get("model");
      const first = entries.get(one);
      entries.set(one, entries.get(other)).set(other, first);
    });
    await expectOptimizerRefused(run, /linear_fc2.*misnamed/);
    await refusal(valuesOf(run, `optimizer.state.${one}.exp_avg`));
  });

  test("state whose length does not fit", async () => {
    const run = copyOfFixture("megatron/torch-dp2");
    await edit(run, "mp_rank_00/model_optim_rng.pt", (state) =>
      state.get("args").state.set("overlap_grad_reduce", false),
    );
    await expectOptimizerRefused(run, /holds 4704 elements.*take 4736/);
  });

  test("state with a file missing, which makes the step incomplete", async () => {
    const run = copyOfFixture("megatron/layerwise-dp2");
    fs.rmSync(path.join(run, "iter_0000002/mp_rank_00/layer_wise_optimizer_1.pt"));
    await expectOptimizerRefused(run, /layer_wise_optimizer_1/);
    expect((await judgeStep(await locate(path.join(run, "iter_0000002")))).fault).toBeDefined();
  });
});
