// Conversions that could succeed and be wrong.
import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { unpickle } from "../../src/encodings/pickle/read.ts";
import { call, float, instance, PyGlobal, PyObject, tuple } from "../../src/encodings/pickle/values.ts";
import { parseIndex } from "../../src/formats/dcp/index-file.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { convert, open } from "../../src/index.ts";
import { convertPlaces } from "../../src/operations/convert.ts";
import { localStorage } from "../../src/storage/local.ts";
import { locate } from "../../src/storage/locate.ts";
import { Place } from "../../src/storage/place.ts";
import {
  along,
  bytesOf,
  counting,
  flipBit,
  parseSafetensors,
  python,
  refusal,
  saveDcp,
  saveSafetensors,
  saveTorch,
  tensorOf,
  zeros,
} from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture, pick, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { unzip } from "../support/zip.ts";

const temporary = (name) => path.join(scratch(), name);
const torchFile = (state) => saveTorch(temporary("in.pt"), state);
const namesIn = async (source) => [...(await open(source)).tensors.keys()];

async function converted(source, name, options = {}) {
  const output = temporary(name);
  return { output, ...(await convert(source, output, { sync: false, ...options })) };
}

function configFile(config) {
  const file = temporary("config.json");
  fs.writeFileSync(file, JSON.stringify(config));
  return file;
}

describe("to hf", () => {
  test.each(["model", "state_dict"])("drops the container %s once, and wrappers anywhere", async (container) => {
    const names = {
      "module._orig_mod.model.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.w": "model.layers.0.w",
      "_forward_module.model.submodule.w": "model.submodule.w",
      "module.model.norm.module": "model.norm.module",
    };
    const weights = Object.fromEntries(Object.keys(names).map((name) => [name, counting([2])]));
    const { output } = await converted(await torchFile({ [container]: weights }), "hf", { to: "hf" });
    expect(await namesIn(output)).toEqual(Object.values(names));
  });

  test.each([
    ["llm.", "model.embed_tokens.weight", "lm_head.weight"],
    ["module.policy.llm.", "_orig_mod.model.norm.weight", "model.embed_tokens.weight"],
    ["model.", "toy.pooler.weight", "cls.bias"],
  ])("names the flag that removes a trainer's own prefix %s", async (prefix, ...names) => {
    const source = await torchFile({ state_dict: Object.fromEntries(names.map((it) => [prefix + it, counting([2])])) });
    const options = { to: "hf", config: configFile({ model_type: "toy" }) };
    const { hint } = await refusal(converted(source, "hf", options));
    const stripPrefix = /stripPrefix: "(.*?)"/.exec(hint)[1];
    const mended = await converted(source, "hf", { ...options, stripPrefix });
    expect(await namesIn(mended.output)).toEqual(names.map((name) => name.replace("_orig_mod.", "")));
    expect(mended.warnings).toEqual([expect.stringContaining("not checked")]);
  });

  test.each([
    ["whisper", "WhisperForConditionalGeneration", "model.decoder.embed_tokens.weight", ["model.proj_out.weight"]],
    ["mamba", "MambaForCausalLM", "backbone.embeddings.weight", ["model.lm_head.weight"]],
    ["bert", "BertForMaskedLM", "bert.embeddings.word_embeddings.weight", ["model.cls.predictions.decoder.weight"]],
    ["toy", "ToyForMaskedLM", "toy.embeddings.word_embeddings.weight", []],
  ])("a release of %s has its own tied head, or a warning", async (model_type, architecture, embedding, heads) => {
    const config = configFile({ model_type, architectures: [architecture], tie_word_embeddings: true });
    const source = await torchFile({ [embedding]: counting([2, 2]) });
    const { output, warnings } = await converted(source, "run", { to: "dcp", release: true, config });
    expect(await namesIn(output)).toEqual([`model.${embedding}`, ...heads]);
    expect(warnings).toEqual(heads.length > 0 ? [] : [expect.stringContaining("not restored")]);
  });

  test("refuses two names that become one", async () => {
    const source = await torchFile({ "module.w": counting([2]), w: counting([2], 1) });
    expect((await refusal(converted(source, "hf", { to: "hf" }))).reason).toContain("are both w");
  });

  test("stores tied embeddings once, and a release has both again", async () => {
    const { source, folder, tensors } = fixture("dcp/fsdp2-qwen3-tied");
    const { output, omitted } = await converted(source, "hf", { to: "hf", config: folder });
    expect(omitted.map(({ name }) => name)).toEqual(["model.lm_head.weight"]);
    expect(await namesIn(output)).not.toContain("lm_head.weight");
    const release = await converted(output, "run", { to: "dcp", release: true });
    expect(await describeTensors(release.output)).toEqual(tensors);
    expect(await open(release.output)).toMatchObject({ iteration: "release" });
  });

  test("restores a tied embedding of which only the head was stored", async () => {
    const { source, folder, tensors } = fixture("dcp/fsdp2-qwen3-tied");
    const [output, embedding] = [path.join(scratch(), "run"), "model.model.embed_tokens.weight"];
    await convert(source, output, { to: "dcp", release: true, config: folder, exclude: [embedding] });
    expect((await describeTensors(output))[embedding]).toEqual(tensors[embedding]);
  });

  test("refuses embeddings that the config ties and that differ", async () => {
    const head = tensorOf(Float32Array.of(0, 1, 2, 9), [2, 2]);
    const source = await torchFile({ "model.embed_tokens.weight": counting([2, 2]), "lm_head.weight": head });
    const tying = (tied) =>
      converted(source, "hf", { to: "hf", config: configFile({ model_type: "toy", tie_word_embeddings: tied }) });
    expect(await refusal(tying(true))).toMatchObject({ code: "invalid", tensor: "lm_head.weight" });
    expect(await namesIn((await tying(false)).output)).toContain("lm_head.weight");
  });

  test("shards the output, indexes it, and sets the config's dtype", async () => {
    const { source, tensors } = fixture("hf/llama-gqa");
    const { output } = await converted(source, "hf", { to: "hf", dtype: "float16", maxShardSize: 2000 });
    const { weight_map: files } = readJson(`${output}/model.safetensors.index.json`);
    expect(Object.keys(files).sort()).toEqual(Object.keys(tensors).sort());
    expect(new Set(Object.values(files)).size).toBeGreaterThan(1);
    for (const [name, file] of Object.entries(files))
      expect(parseSafetensors(`${output}/${file}`).tensors[name].dtype).toBe("F16");
    expect(readJson(`${output}/config.json`).dtype).toBe("float16");
  });
});

describe("beside Adam's state", () => {
  const state = () => ({
    model: { w: tensorOf(Float32Array.of(1.00390625, 1.01171875, 257, 3.4e38)), count: zeros([], "int64") },
    optimizer: {
      state: { w: { step: counting([], 257), exp_avg: counting([4], 257), exp_avg_sq: counting([4], 0.1) } },
    },
  });

  test("a cast rounds weights to even, and leaves the step and the moments", async () => {
    const source = await saveDcp(scratch(), state());
    const { output } = await converted(source, "out.safetensors", { dtype: "bfloat16", allow: ["overflow"] });
    const others = async (place) => pick(await describeTensors(place), (name) => name !== "model.w");
    expect(await others(output)).toEqual(await others(source));
    expect(parseSafetensors(output).tensors["model.w"].data).toEqual(
      bytesOf(Uint16Array.of(0x3f80, 0x3f82, 0x4380, 0x7f80)),
    );
  });

  test.each([{ to: "hf" }, { to: "torch", weightsOnly: true }])("%o reads no moments", async (options) => {
    const source = await saveDcp(scratch(), state(), along(0, 2));
    const reads = [];
    const watched = {
      ...localStorage,
      open(file, info) {
        const { name, size, read } = localStorage.open(file, info);
        const record = (into, start) => {
          reads.push({ file: path.basename(file), start, end: start + into.length });
          return read(into, start);
        };
        return { name, size, read: record };
      },
    };
    await convertPlaces(new Place(watched, source), await locate(temporary("out")), options);
    const wasRead = ({ place: { file, position, length } }) =>
      reads.some((read) => read.file === file && read.start < position + length && read.end > position);
    const { entries } = parseIndex(fs.readFileSync(`${source}/.metadata`));
    expect(entries.filter(({ chunks }) => chunks.slice().some(wasRead)).map(({ name }) => name)).toEqual([
      "model.w",
      "model.count",
      "optimizer.state.w.step",
    ]);
  });
});

test("float8 weights with scales are not cast, even if the scales are left out", async () => {
  const source = await torchFile({
    "a.weight": zeros([4, 4], "float8_e4m3fn"),
    "a.weight_scale_inv": counting([1, 1]),
  });
  for (const exclude of [[], ["*scale*"]]) {
    const { message } = await refusal(converted(source, "out.pt", { dtype: "bfloat16", exclude, allow: ["misfit"] }));
    expect(message).toMatch(/"a.weight": .*"a.weight_scale_inv"/);
  }
  expect((await refusal(converted(source, "out.pt", { exclude: ["*scale*"] }))).reason).toMatch(/scale is excluded/);
});

test.each(["hf", "safetensors"])("a module that was pickled whole is explained, to %s", async (to) => {
  const module = instance(new PyGlobal("torch.nn.modules.linear", "Linear"), { weight: counting([2, 2]) });
  const error = await refusal(converted(await torchFile({ model: module }), "out", { to }));
  expect(error.hint).toContain("state_dict()");
});

test("objects keep their types, order and cycles from torch to torch", async () => {
  const loop = [1];
  loop.push(loop);
  const ordered = new PyObject("call", new PyGlobal("collections", "OrderedDict"), [], python({ _metadata: 1 }));
  ordered.entries = new Map([
    ["10", float(1)],
    [2, tuple(1, [2n ** 70n])],
    ["__proto__", new Map()],
  ]);
  const source = await torchFile({
    ordered,
    loop: tuple(loop),
    thing: instance(new PyGlobal("my", "Thing"), { size: 1 }),
  });
  const { output } = await converted(source, "out.pt");
  const pickled = async (file) => (await unzip(fs.readFileSync(file))).get("archive/data.pkl");
  expect(await pickled(output)).toEqual(await pickled(source));
});

test("a Python 3.13 path is data, and is written so that any Python loads it", async () => {
  const source = await torchFile({ w: counting([2]), path: call(new PyGlobal("pathlib._local", "PosixPath"), "/a") });
  expect((await open(source)).get("path")).toBe("/a");
  expect(unpickle((await unzip(fs.readFileSync(source))).get("archive/data.pkl")).get("path").type).toBe(
    "pathlib.PosixPath",
  );
  expect((await open(fixture("dcp/torch-2.14-python-3.13").source)).tensors.size).toBeGreaterThan(0);
});

test("tied tensors still share a storage in a torch file, after a cast too", async () => {
  const tied = counting([4]);
  const { output } = await converted(await torchFile({ a: tied, b: tied }), "out.pt", { dtype: "float16" });
  const state = await readTorchFile(await (await locate(output)).open());
  expect(state.get("a").pieces[0].source).toBe(state.get("b").pieces[0].source);
});

test("ranks cut rows as FSDP does", async () => {
  const source = await torchFile({
    ten: counting([10, 2]),
    two: counting([2]),
    scalar: counting([]),
    none: zeros([0, 3]),
  });
  const { output } = await converted(source, "dcp", { to: "dcp", ranks: 4 });
  const { entries } = parseIndex(fs.readFileSync(`${output}/.metadata`));
  const rows = Object.fromEntries(entries.map(({ name, chunks }) => [name, chunks.slice().map(({ size }) => size[0])]));
  expect(rows).toEqual({ ten: [3, 3, 3, 1], two: [1, 1], scalar: [undefined], none: [0] });
  expect(await describeTensors(output)).toEqual(await describeTensors(source));
});

test("selection reports everything that it leaves out", async () => {
  const source = await torchFile({
    model: { "a.w": counting([1]), "a.b": counting([1]) },
    rng: counting([1]),
    step: 1,
  });
  const options = { include: ["model.*", "step"], exclude: ["*.b", "typo"], stripPrefix: "model" };
  const { output, omitted, warnings } = await converted(source, "out.safetensors", options);
  expect(await namesIn(output)).toEqual(["a.w"]);
  expect(omitted).toEqual([
    { name: "model.a.b", kind: "tensor", reason: "excluded" },
    { name: "rng", kind: "tensor", reason: "not included" },
    { name: "step", kind: "object", reason: "not a tensor" },
  ]);
  expect(warnings).toEqual(['`exclude: ["typo"]` matches no name']);
});

test("a safetensors file's own metadata is kept, or reported", async () => {
  const notes = { format: "mlx", ss_network_alpha: "16" };
  const source = await saveSafetensors(temporary("in.safetensors"), { w: counting([2]) }, notes);
  const { output, omitted } = await converted(source, "out.safetensors", { dtype: "float16" });
  expect([parseSafetensors(output).metadata, omitted]).toMatchObject([notes, []]);
  expect((await converted(source, "out.pt")).omitted).toMatchObject([{ name: "__metadata__" }]);
});

test("with checks off, damaged data is copied as it is", async () => {
  const source = await torchFile({ w: tensorOf(Buffer.from("marker"), [6], "uint8") });
  flipBit(source, fs.readFileSync(source).indexOf("marker"));
  expect(await refusal(converted(source, "out.safetensors"))).toMatchObject({ file: source, tensor: "w" });
  const { output } = await converted(source, "out.safetensors", { check: false });
  expect(String(parseSafetensors(output).tensors.w.data)).toBe("larker");
});

test.each([
  ["out", {}, /does not say which format/],
  ["out", { to: "onnx" }, /onnx is not a format/],
  ["out.pt", { ranks: 2 }, /`ranks` means nothing for torch/],
  ["out", { to: "dcp", ranks: 0 }, /whole number/],
  ["out.pt", { dtype: "int8" }, /cannot be cast to int8/],
  ["out.pt", { include: ["b"] }, /such as "a.b"/],
  ["out.pt", { exclude: ["*"] }, /leaves nothing/],
  ["out.pt", { stripPrefix: "z" }, /no name begins/],
  ["out.pt", { iteration: 3 }, /not a run folder/],
  ["out.safetensors", {}, /"a.b": two different entries/],
  ["out", { to: "dcp" }, /"a.b": two different entries/],
])("refuses %s with %o", async (name, options, message) => {
  const source = await torchFile({ "a.b": counting([1]), a: { b: counting([1], 1) } });
  expect((await refusal(converted(source, name, options))).message).toMatch(message);
});

test.each(["pytorch_model_fsdp_0", "weights", "model_and_optim"])("finds a checkpoint in %s/", async (name) => {
  const folder = scratch();
  await saveDcp(path.join(folder, name), { w: counting([2]) });
  expect(await namesIn(folder)).toEqual(["w"]);
  await saveDcp(path.join(folder, "z"), { w: counting([2]) });
  expect((await refusal(open(folder))).reason).toBe(`it holds several checkpoints: ${name}, z`);
});

test("checks a small storage of which it takes only a little", async () => {
  const source = copyOfFixture("torch-save/views");
  const { data } = await (await open(source)).tensor("base").read();
  flipBit(source, fs.readFileSync(source).indexOf(bytesOf(data)));
  const error = await refusal(convert(source, path.join(scratch(), "out.pt"), { include: ["element"] }));
  expect(error.message).toMatch(/checksum/);
});
