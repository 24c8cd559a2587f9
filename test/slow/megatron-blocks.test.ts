// A block and a stack that exist only here show that the Megatron formats need nothing but a registry line.
import path from "node:path";
import { describe, expect, test, vi } from "vitest";
import { instance, PyGlobal } from "../../src/encodings/pickle/values.ts";
import { convert, open } from "../../src/index.ts";
import { counting, saveTorch } from "../support/checkpoints.ts";
import { describeTensors } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

vi.mock("../../src/models/blocks/registry.ts", async (original) => {
  const { BLOCKS, MODEL_PARTS, STACKS } = await original<typeof import("../../src/models/blocks/registry.ts")>();
  const { columnParallel, norm } = await import("../../src/models/blocks/module.ts");
  const sectioned = { cut: { axis: 0, parts: [2, 1] }, sections: ["x", "y"] };
  const sample = {
    name: "sample",
    modules: [
      norm("input_layernorm", "sample.in"),
      { name: "sample", parameters: { filter_weight: { ...sectioned, storedAs: "filter.weight" } } },
      columnParallel("sample.in", sectioned),
    ],
  };
  const wrapper = { before: [columnParallel("join")], child: "inner", childStoredAs: "stored", after: [norm("last")] };
  const extra = { name: "extra", stage: "last", isStacked: () => false, wrapper };
  return {
    BLOCKS: [sample, ...BLOCKS],
    MODEL_PARTS: MODEL_PARTS.toSpliced(-1, 0, extra as never),
    STACKS: [...STACKS, extra],
  };
});

const EMBEDDING = { "embedding.word_embeddings.weight": [256, 1] };
const under = (prefix, shapes) => Object.fromEntries(Object.entries(shapes).map(([name, it]) => [prefix + name, it]));
const layers = (stack, count, shapes) =>
  Object.assign({}, ...Array.from({ length: count }, (_, layer) => under(`${stack}.layers.${layer}.`, shapes)));

/** In a file that is laid out as one rank's. Every element has a value of its own. */
async function checkpoint(shapes, args = {}) {
  const folder = scratch();
  const tensors = Object.entries<number[]>(shapes).map(([name, shape], at) => [name, counting(shape, 1000 * at)]);
  await saveTorch(path.join(folder, "mp_rank_00/model_optim_rng.pt"), {
    model: Object.fromEntries(tensors),
    args: instance(new PyGlobal("argparse", "Namespace"), args),
  });
  return folder;
}

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { to: "megatron", sync: false, ...options });
  return output;
}

const storedKeys = async (run) => [...(await open(run, { raw: true })).tensors.keys()];

describe("a new block in a new stack", () => {
  const block = { "sample.filter_weight": [6, 1], "sample.in.layer_norm_weight": [1], "sample.in.weight": [6, 1] };
  const wrapped = { "join.weight": [2, 1], ...under("inner.", block), "last.weight": [1] };
  const shapes = { ...EMBEDDING, ...layers("decoder", 2, block), ...layers("extra", 1, wrapped) };

  test("is stored by its sections and stored names, and read back in order", async () => {
    const source = await checkpoint(shapes);
    const output = await converted(source, { tp: 2 });
    expect(await storedKeys(output)).toEqual(
      expect.arrayContaining(["decoder.layers.sample.in.weight.y", "extra.layers.0.stored.sample.filter.weight.x"]),
    );
    expect([...(await open(output)).tensors.keys()]).toEqual(Object.keys(shapes));
    expect(await describeTensors(output)).toEqual(await describeTensors(source));
  });

  test("is cut section by section, on its own stage, under either spec", async () => {
    const source = await checkpoint(shapes, { num_attention_heads: 2 });
    const output = await converted(source, { to: "megatron-torch", tp: 2, pp: 2, spec: "local" });
    const raw = await open(output, { raw: true });
    const layer = "mp_rank_01_001.model_optim_rng.model.extra.layers.0.inner";
    expect([...(await raw.tensor(`${layer}.sample.in.weight`).read()).data]).toEqual([10002, 10003, 10005]);
    expect(raw.tensors.has(`${layer}.input_layernorm.weight`)).toBe(true);
    expect(await describeTensors(await converted(output, { spec: "te" }))).toEqual(await describeTensors(source));
  });
});

describe("what no block describes", () => {
  const linear = { "mlp.linear_fc1.weight": [2, 1] };

  test.each(["encoder", "vision_model.decoder"])("a second stack, %s, is counted on its own", async (stack) => {
    const source = await checkpoint({ ...EMBEDDING, ...layers("decoder", 2, linear), ...layers(stack, 3, linear) });
    const output = await converted(source, {});
    expect((await open(output, { raw: true })).tensor(`${stack}.layers.mlp.linear_fc1.weight`).shape).toEqual([
      3, 2, 1,
    ]);
    expect(await describeTensors(output)).toEqual(await describeTensors(source));
  });

  test.each(["encoder", "language_model.decoder"])("per-rank files with only %s are sound", async (stack) => {
    expect((await open(await checkpoint(layers(stack, 2, linear), { num_layers: 2 }))).tensors.size).toBe(2);
    await expect(open(await checkpoint(layers(stack, 2, linear), { num_layers: 3 }))).rejects.toMatchObject({
      code: "damaged",
    });
  });

  test("a layer with other attention keeps its norms' names, and its spec", async () => {
    const other = {
      "input_layernorm.weight": [1],
      "self_attention.linear_other.weight": [1, 1],
      "pre_mlp_layernorm.weight": [1],
      ...linear,
    };
    const source = await checkpoint(layers("decoder", 1, other), { transformer_impl: "local" });
    expect((await storedKeys(await converted(source, {}))).sort()).toEqual(
      Object.keys(under("decoder.layers.", other)).sort(),
    );
    await expect(converted(source, { spec: "te" })).rejects.toThrow(/linear_other.*how the te spec names/);
  });

  test("the final norm has an extra state under the local spec too", async () => {
    const source = await checkpoint({ ...EMBEDDING, "decoder.final_layernorm.weight": [1] });
    const raw = await open(await converted(source, { spec: "local" }), { raw: true });
    expect(raw.get("decoder.final_layernorm._extra_state/shard_0_1")).toEqual([null]);
  });
});
