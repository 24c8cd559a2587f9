import fs from "node:fs";
import { describe, expect, test } from "vitest";
import { convert, open, reshard } from "../../src/index.ts";
import { describeTensors, expectObjects, fixture, fixtureNames, pick, sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { job, joinedBytes, rowsOf } from "./support.ts";

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([key, it]) => [key, change(it)]));
const renamed = (object, rename) => Object.fromEntries(Object.entries(object).map(([key, it]) => [rename(key), it]));

/** Nests dotted names under their first part. */
function nested(flat) {
  const state = {};
  for (const [name, value] of Object.entries(flat)) {
    const [top, ...rest] = name.split(".");
    state[top] = rest.length === 0 ? value : Object.assign(state[top] ?? {}, { [rest.join(".")]: value });
  }
  return state;
}

/** Loads rows of `tensors` on each rank, and checks the hashes of all that were found. */
async function expectLoads(source, ranks, { tensors, objects = {} }, options = {}) {
  const all = await job(ranks, source, async (checkpointer, group) => {
    const shards = mapValues(tensors, (tensor) => rowsOf(tensor, group));
    const state = nested({ ...shards, ...mapValues(objects, () => 0), extraState: {} });
    return { shards, state, result: await checkpointer.load(state, options) };
  });
  const names = Object.keys(tensors).filter((name) => !all[0].result.missing.includes(name));
  expect(names).not.toEqual([]);
  expect(names.map((name) => sha256(joinedBytes(all.map(({ shards }) => shards[name]))))).toEqual(
    names.map((name) => tensors[name].sha256),
  );
  return all;
}

describe.each(fixtureNames("run-dir"))("%s", (name) => {
  const expected = fixture(name);
  const objects = expected.release ? {} : expected.objects;

  test.each([
    [1, "all"],
    [3, "all"],
    [3, "first"],
  ])("loads on %i ranks, read by %s", async (ranks, readers) => {
    const options = { readers, fallback: true };
    const all = await expectLoads(`${expected.folder}/checkpoint`, ranks, { ...expected, objects }, options);
    for (const [rank, { state, result }] of all.entries()) {
      expect(result).toMatchObject({ iteration: expected.iteration, release: expected.release, missing: [] });
      for (const [key, value] of Object.entries(objects)) {
        expect(state.optimizer[key.slice("optimizer.".length)]).toEqual(value);
      }
      const own = expected.extraState?.[rank];
      expect(result.extraState?.loaded ?? false).toBe(own !== undefined);
      if (!own) continue;
      expectObjects(new Map(Object.entries(state.extraState)), own.objects);
      expect(sha256(state.extraState.torch_rng_state)).toBe(own.tensors.torch_rng_state.sha256);
    }
  });
});

test("a tracker that is ahead of its data is an error that names the whole step", async () => {
  const { folder, ...expected } = fixture("run-dir/tracker-ahead");
  await expect(expectLoads(`${folder}/checkpoint`, 2, expected)).rejects.toThrow(/iteration 8.*iter_0000004/);
});

describe("LoRA", () => {
  const wrapped = (name) => name.replace(/(q_proj|v_proj)\.weight$/, "$1.base_layer.weight");

  test.each([
    ["lora-base-layer", (name) => name.replace(".base_layer", "")],
    ["lora-stripped", wrapped],
  ])("%s loads under the other spelling", async (name, rename) => {
    const { source, tensors } = fixture(`run-dir/${name}`);
    expect(Object.keys(renamed(tensors, rename))).not.toEqual(Object.keys(tensors));
    const [{ result }] = await expectLoads(source, 2, { tensors: renamed(tensors, rename) });
    expect(result.missing).toEqual([]);
  });

  test("a plain checkpoint fills the base, and the adapters are reported", async () => {
    const { source, tensors } = fixture("run-dir/two-iterations");
    const adapter = "model.model.layers.0.self_attn.q_proj.lora_A.default.weight";
    const weights = Object.fromEntries(Object.entries(tensors).filter(([name]) => name.startsWith("model.")));
    const wanted = { ...renamed(weights, wrapped), [adapter]: { dtype: "float32", shape: [2, 8] } };
    const [{ result }] = await expectLoads(source, 2, { tensors: wanted });
    expect(result.missing).toEqual([adapter]);
  });

  test("an adapter that a LoRA checkpoint lacks is refused, and only whole `base_layer` parts are dropped", async () => {
    await job(1, scratch(), async (checkpointer) => {
      await checkpointer.save({ model: { "a.lora_A.w": 1, "b_norm.w": 1, "c.w": 1 } }, { iteration: 1 });
      for (const model of [{ "b.lora_A.w": 0 }, { "b.base_layer_norm.w": 0 }, { "c.w": 0, "c.base_layer.w": 0 }]) {
        await expect(checkpointer.load({ model })).rejects.toThrow("does not have it");
      }
    });
  });
});

describe("other formats", () => {
  test.each(["hf/llama-gqa", "hf/bin-sharded"])("%s fills a model", async (name) => {
    const { source, tensors } = fixture(name);
    await expectLoads(scratch(), 3, { tensors: renamed(tensors, (key) => `model.${key}`) }, { from: source });
  });

  test("a tied head that a Hugging Face folder stores once is filled", async () => {
    const { source, tensors } = fixture("hf/qwen3");
    expect(tensors).not.toHaveProperty(["lm_head.weight"]);
    const all = { ...tensors, "lm_head.weight": tensors["model.embed_tokens.weight"] };
    await expectLoads(source, 2, { tensors: renamed(all, (key) => `model.${key}`) });
  });

  test.each(["all", "first"])(
    "published experts load fused, as transformers holds them, read by %s",
    async (readers) => {
      const { source, folder, tensors } = fixture("dcp/fsdp2-qwen3-moe-fused");
      const published = `${scratch()}/hf`;
      await convert(source, published, { to: "hf", config: `${folder}/config.json`, sync: false });
      const fused = { tensors: pick(tensors, (name) => name.startsWith("model.")) };
      await expectLoads(published, 2, fused, { readers });
      await expectLoads(published, 2, fused, { names: "transformers", readers });
    },
  );

  test("Megatron's names load as those of transformers", async () => {
    const { source, folder } = fixture("megatron/hf-pair-llama");
    const tensors = renamed(await describeTensors(`${folder}/hf`), (name) => `model.${name}`);
    await expectLoads(source, 2, { tensors }, { names: "transformers", config: `${folder}/hf`, finetune: true });
  });

  test("rules rename a weight, and its optimizer state follows", async () => {
    const stateOf = (name, value) => ({
      model: { [name]: Float32Array.of(value) },
      optimizer: { state: { [name]: { exp_avg: Float32Array.of(2 * value) } } },
    });
    await job(1, scratch(), async (checkpointer) => {
      await checkpointer.save(stateOf("a.weight", 3), { iteration: 1 });
      const state = stateOf("b.weight", 0);
      await checkpointer.load(state, { rules: [{ rename: "a.*", to: "b.*" }] });
      expect(state).toEqual(stateOf("b.weight", 3));
    });
  });

  test.each(["safetensors", "torch"])("model and optimizer load from one %s file", async (to) => {
    const { source, tensors } = fixture("run-dir/two-iterations");
    const file = `${scratch()}/state`;
    await convert(source, file, { to, sync: false });
    await expectLoads(file, 3, { tensors });
  });

  test("a DeepSpeed checkpoint resumes under torch's names, as its conversion does", async () => {
    const [{ source }] = fixtureNames("deepspeed").map(fixture);
    const converted = `${scratch()}/dcp`;
    await convert(source, converted, { to: "dcp", sync: false });
    await using checkpoint = await open(converted);
    const tensors = {};
    for (const [name, tensor] of checkpoint.tensors) {
      if (/^(model|optimizer\.state)\./.test(name))
        tensors[name] = {
          ...tensor,
          dtype: tensor.dtype,
          shape: tensor.shape,
          sha256: sha256((await tensor.read()).data),
        };
    }
    await expectLoads(source, 2, { tensors });
  });

  test.each(["all", "first", "any"])("Megatron's shifted optimizer state is refused, read by %s", async (readers) => {
    const sound = fixture("megatron/dist-dp2-fully-reshardable");
    const { source, tensors } = fixture("megatron/dist-dp2-fully-reshardable-shifted");
    const name = "optimizer.state.embedding.word_embeddings.weight.exp_avg";
    await expectLoads(sound.source, 2, { tensors: { [name]: sound.tensors[name] } }, { readers });
    await job(2, source, async (checkpointer, group) => {
      const target = rowsOf(sound.tensors[name], group);
      await expect(checkpointer.load(nested({ [name]: target }), { readers })).rejects.toThrow(/is shifted/);
      await expect(reshard(source, nested({ [name]: target }), { group })).rejects.toThrow(/is shifted/);
      expect(target.parts[0].data.some(Boolean)).toBe(false);
    });
    const weight = "embedding.word_embeddings.weight";
    await expectLoads(source, 2, { tensors: { [weight]: tensors[weight] } }, { readers, strict: false });
  });

  test("a Paddle folder loads when each rank has only some of its files", async () => {
    const { source, tensors } = fixture("paddle/splits");
    const folders = [scratch(), scratch()];
    for (const [index, file] of fs.readdirSync(source).entries())
      fs.cpSync(`${source}/${file}`, `${folders[index % 2]}/${file}`);
    const all = await job(2, scratch(), async (checkpointer, group) => {
      const state = mapValues(tensors, (tensor) => rowsOf(tensor, group));
      await checkpointer.load(state, { from: folders[group.rank], readers: "any" });
      return state;
    });
    for (const [name, tensor] of Object.entries(tensors))
      expect(sha256(joinedBytes(all.map((it) => it[name])))).toBe(tensor.sha256);
  });
});
