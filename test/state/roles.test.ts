// Which tensors are the model, in the shapes that real trainers save.
import path from "node:path";
import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { counting, refusal, saveDcp, saveTorch, zeros } from "../support/checkpoints.ts";
import { describeTensors } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const NAMES = ["embed.weight", "layers.0.state.weight", "norm.bias"];
const mapNames = (prefix, value) => Object.fromEntries(NAMES.map((name, index) => [prefix + name, value(index)]));
const model = (prefix = "", first = 0) => mapNames(prefix, (index) => counting([2, 3], first + index));
const average = (prefix = "") => model(prefix, 100);
const moments = () => ({ step: counting([], 257), exp_avg: counting([2, 3], 7), exp_avg_sq: counting([2, 3], 8) });
const adamByIndex = () => ({
  state: new Map(NAMES.map((_, index) => [index, new Map(Object.entries(moments()))])),
  param_groups: [{ lr: 0.1, params: [0, 1, 2] }],
});
const adamByName = () => ({ state: mapNames("", moments), param_groups: [{ lr: 0.1, params: NAMES }] });
const flatAdam = () =>
  Object.fromEntries(
    NAMES.flatMap((name) => [
      ...Object.entries(moments()).map(([key, value]) => [`state.${name}.${key}`, value]),
      [`param_groups.${name}.lr`, 0.1],
    ]),
  );
const rng = () => zeros([16], "uint8");

const TRAINERS = {
  "a bare state dict": model(),
  Lightning: { epoch: 1, state_dict: model(), optimizer_states: [adamByIndex()], callbacks: { best: counting([]) } },
  nanoGPT: { model: model("_orig_mod."), optimizer: adamByIndex(), iter_num: 5, best_val_loss: counting([]) },
  "torch's tutorial": { model_state_dict: model("module."), optimizer_state_dict: adamByIndex(), loss: counting([]) },
  torchtitan: {
    ...model(),
    optimizer: flatAdam(),
    train_state: { step: zeros([], "int32") },
    dataloader: { r: rng() },
  },
  "a Stateful app": { app: { model: model(), optim: adamByName() } },
  Composer: { state: { model: model(), optimizers: { DecoupledAdamW: adamByName() } }, rng: [{ torch: rng() }] },
  "an average beside the model": { ema: average(), model: model(), optimizer: adamByName() },
  "an average that wraps a module": { model_ema: { module: average() }, model: model(), optimizer: adamByName() },
  "a loader with a state_dict": { model: model(), loader: { state_dict: { seed: rng() } }, optimizer: adamByName() },
  "a container of any name": { generator: model(), opt_g: adamByIndex(), rng: rng(), loss: counting([]) },
};

async function weightsOf(source, options = {}) {
  const output = path.join(scratch(), "hf");
  await convert(source, output, { to: "hf", sync: false, ...options });
  return describeTensors(output);
}

const described = async (state) => describeTensors(await saveTorch(path.join(scratch(), "plain.pt"), state));

test.each(Object.entries(TRAINERS))("finds the model of %s", async (_, state) => {
  for (const source of [await saveTorch(path.join(scratch(), "in.pt"), state), await saveDcp(scratch(), state)])
    expect(await weightsOf(source)).toEqual(await described(model()));
});

test.each(["Lightning", "torch's tutorial", "a Stateful app", "Composer", "an average beside the model"])(
  "finds the model of %s once safetensors has flattened its names",
  async (trainer) => {
    const flat = path.join(scratch(), "flat.safetensors");
    await convert(await saveDcp(scratch(), TRAINERS[trainer]), flat, { sync: false, exclude: ["callbacks.*", "loss"] });
    expect(await weightsOf(flat)).toEqual(await described(model()));
  },
);

test.each(Object.entries(TRAINERS))("casts the model of %s, and nothing else", async (_, state) => {
  const output = path.join(scratch(), "out.pt");
  await convert(await saveDcp(scratch(), state), output, { dtype: "bfloat16", sync: false });
  const cast = [...(await open(output)).tensors.values()].filter(({ dtype }) => dtype === "bfloat16");
  expect(cast.map(({ name }) => NAMES.find((each) => name.endsWith(each)))).toEqual(NAMES);
});

test("the average is the model when it alone is chosen", async () => {
  for (const trainer of ["an average beside the model", "an average that wraps a module"]) {
    const source = await saveDcp(scratch(), TRAINERS[trainer]);
    expect(await weightsOf(source, { include: ["*ema.*"] })).toEqual(await described(average()));
  }
});

test.each([
  [{ generator: model(), discriminator: average() }, "generator.*, discriminator.*"],
  [{ actor: { model: model() }, critic: { model: average() } }, "actor.model.*, critic.model.*"],
  [{ generator: model(), ema: { module: average() } }, "generator.*, ema.module.*"],
])("does not guess between two models", async (state, listed) => {
  expect((await refusal(weightsOf(await saveDcp(scratch(), state)))).message).toContain(listed);
});

test("a bare optimizer file has no weights", async () => {
  const [source, output] = ["optimizer.pt", "out.pt"].map((name) => path.join(scratch(), name));
  await saveTorch(source, adamByIndex());
  expect((await refusal(weightsOf(source))).reason).toBe("it holds no model weights");
  const { warnings } = await convert(source, output, { dtype: "bfloat16", sync: false });
  expect(warnings).toEqual([expect.stringContaining("there are none")]);
  expect(await describeTensors(output)).toEqual(await describeTensors(source));
});
