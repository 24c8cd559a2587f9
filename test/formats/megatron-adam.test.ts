import path from "node:path";
import { expect, test } from "vitest";
import { instance, PyGlobal, tuple } from "../../src/encodings/pickle/values.ts";
import { convert, open } from "../../src/index.ts";
import { counting, saveTorch, tensorOf } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

const SHAPES = {
  embedding: ["embedding.word_embeddings.weight", [2, 2]],
  first: ["decoder.layers.0.mlp.linear_fc1.weight", [2, 2]],
  second: ["decoder.layers.0.mlp.linear_fc2.weight", [2, 2]],
  norm: ["decoder.final_layernorm.weight", [2]],
  head: ["output_layer.weight", [2, 2]],
} as const;
const ADAM = { lr: 0.5, betas: tuple(0.9, 0.99), eps: 1e-8, weight_decay: 0.1 };

/** Hands Megatron an optimizer that has a group for each parameter. */
async function handedOver(changes, { states = ["exp_avg", "exp_avg_sq"], allow = [] } = {}) {
  const each = (value) => Object.fromEntries(Object.values(SHAPES).map(([name, shape]) => [name, value([...shape])]));
  const step = tensorOf(Float32Array.of(7), []);
  const source = await saveTorch(path.join(scratch(), "state.pt"), {
    model: each(counting),
    optimizer: {
      state: each((shape) => ({ step, ...Object.fromEntries(states.map((state) => [state, counting(shape)])) })),
      param_groups: Object.entries(SHAPES).map(([key, [name]]) => ({
        params: [name],
        ...ADAM,
        ...changes.all,
        ...changes[key],
      })),
    },
    args: instance(new PyGlobal("argparse", "Namespace"), { num_layers: 1, hidden_size: 2, num_attention_heads: 1 }),
  });
  const output = path.join(scratch(), "out");
  return { output, ...(await convert(source, output, { to: "megatron", allow, sync: false })) };
}

test.each([
  [{ second: { lr: 0.25 } }, /linear_fc2.*learning rate is 0.25/],
  [{ norm: { initial_lr: 1 } }, /final_layernorm.*learning rate is 0.5 from 1/],
  [{ head: { lr: 0.25 } }, /output_layer.*learning rate/],
  [{ embedding: { weight_decay: 0 } }, /word_embeddings.*weight decay is 0/],
  [{ second: { betas: tuple(0.9, 0.5) } }, /betas/],
  [{ all: { decoupled_weight_decay: false } }, /L2 penalty/],
  [{ all: { bias_correction: false } }, /bias correction/],
])("settings that Megatron would change are refused: %j", (changes, message) =>
  expect(handedOver(changes)).rejects.toThrow(message),
);

test("they can be allowed, and what remains to be known is said", async () => {
  const { warnings } = await handedOver({ second: { lr: 0.25 } }, { allow: ["optimizer-settings"] });
  expect(warnings.join()).toMatch(/learning rate is 0.25.*decays no norms.*no tokenizer_type/);
});

test.each([
  ["Adamax", {}, ["exp_avg", "exp_inf"]],
  ["Lion", {}, ["exp_avg"]],
  ["RAdam", { all: { foreach: null } }, undefined],
  ["LAMB", { all: { grad_averaging: true } }, undefined],
  ["AMSGrad in one group", { norm: { amsgrad: true } }, undefined],
])("%s is not taken for Adam", (_, changes, states) =>
  expect(handedOver(changes, { states })).rejects.toThrow(/only Adam/),
);

test("an embedding and a head with a rate of their own get Megatron's decoupled group", async () => {
  const { output, warnings } = await handedOver({ embedding: { lr: 2 }, head: { lr: 2 } });
  expect(warnings.join()).toMatch(/--lr 0.5 .*--decoupled-lr 2/);
  expect((await open(output)).get("optimizer.param_groups")).toMatchObject([
    { max_lr: 0.5, params: [SHAPES.first[0], SHAPES.second[0]] },
    { max_lr: 2, lr: 2, params: [SHAPES.embedding[0], SHAPES.head[0]] },
    { max_lr: 0.5, wd_mult: 0, params: [SHAPES.norm[0]] },
  ]);
});
