import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { call, dict, PyGlobal, tuple } from "../../src/encodings/pickle/values.ts";
import { pickle, pickleInline } from "../../src/encodings/pickle/write.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { spellArray } from "../../src/formats/paddle/arrays.ts";
import { parseMetadata, pickleMetadata } from "../../src/formats/paddle/metadata.ts";
import { NAME_TABLE, SLICE_TABLE } from "../../src/formats/paddle/names.ts";
import { readPaddleFile } from "../../src/formats/paddle/read-file.ts";
import { convert, open } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { locate } from "../../src/storage/locate.ts";
import { Tensor } from "../../src/tensor/tensor.ts";
import { bytesOf, counting, refusal, saveTorch, writeFiles, zeros } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture, fixtureNames } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const sync = false;
const array = (tensor) => spellArray(tensor, "tensor");

/** Pickles `value` with its tensors as bare numpy arrays. */
async function savePickle(name, value, spell = array) {
  const segments = pickleInline(value, spell).map((it) => (it instanceof Tensor ? { name, tensor: it } : it));
  return path.join(await writeFiles(scratch(), [{ name, segments }]), name);
}

function saveBytes(name, bytes) {
  const file = path.join(scratch(), name);
  fs.writeFileSync(file, bytes);
  return file;
}

/** A pickle of protocol 2 with one array, which has `bytes` whatever its shape. */
function textPickle(shape, bytes) {
  const record = array(zeros(shape, "uint8"));
  record.state.items[4] = bytes;
  return pickle(dict({ w: record }));
}

const valuesOf = async (source, name) => [...(await (await open(source)).tensor(name).read()).data];
const toSafetensors = (source, options = {}) => convert(source, `${scratch()}/out.safetensors`, { sync, ...options });

describe("a paddle.save file", () => {
  test("is opened without reading its tensors", async () => {
    const file = await savePickle("big.pdparams", dict({ a: zeros([2 ** 19]), b: zeros([2 ** 19]) }));
    const bytes = memoryBytes(fs.readFileSync(file));
    let read = 0;
    const counted = (into, position) => {
      read += into.length;
      return bytes.read(into, position);
    };
    expect((await readPaddleFile({ ...bytes, read: counted })).size).toBe(2);
    expect(read).toBeLessThan(2 ** 16);
  });

  test("keeps texts and bytes that are no tensors, wherever a window ends", async () => {
    const notes = Array.from({ length: 90 }, (_, index) => `${index}é`.repeat(5 * index));
    const file = await savePickle("a.pdparams", dict({ notes, blob: Buffer.from([0, 200]), w: counting([2]) }));
    const checkpoint = await open(file);
    expect(checkpoint.get("notes")).toEqual(notes);
    expect([...checkpoint.get("blob")]).toEqual([0, 200]);
    expect(await valuesOf(file, "w")).toEqual([0, 1]);
  });

  test("of protocol 2 is decoded across chunks, from any position", async () => {
    const bytes = Buffer.from(Array.from({ length: 150_000 }, (_, index) => (index * 7) % 256));
    const tensor = (await open(saveBytes("a.pdparams", textPickle([bytes.length], bytes)))).tensor("w");
    expect(bytesOf((await tensor.slice([100_000, 100_300]).read()).data)).toEqual(bytes.subarray(100_000, 100_300));
    expect(bytesOf((await tensor.read()).data).equals(bytes)).toBe(true);
  });

  test.each([1500, 2100, 4500])("of protocol 2 is refused if an array of 2000 bytes has %i", async (length) => {
    const file = saveBytes("a.pdparams", textPickle([2000], Buffer.alloc(length, Buffer.of(65, 200))));
    expect((await refusal(toSafetensors(file))).code).toBe("damaged");
  });

  test("has its sliced arrays joined", async () => {
    const table = dict({ w: dict({ OriginShape: tuple(2, 3), slices: ["w@@.0", "w@@.1"] }) });
    const state = { "w@@.0": counting([4]), "w@@.1": counting([2], 4), [SLICE_TABLE]: table };
    const file = await savePickle("a.pdparams", dict(state));
    expect(await describeTensors(file)).toEqual({ w: expect.objectContaining({ shape: [2, 3] }) });
    expect(await valuesOf(file, "w")).toEqual([0, 1, 2, 3, 4, 5]);
  });

  test("may spell a static tensor with Paddle's own function", async () => {
    const rebuild = new PyGlobal("paddle.framework.io_utils", "_reconstruct_dense_tensor_data");
    const file = await savePickle("a.pdtensor", dict({ w: counting([2]) }), (it) => call(rebuild, array(it)));
    expect(await valuesOf(file, "w")).toEqual([0, 1]);
  });

  test("has bfloat16 for uint16, unless nothing says that it is Paddle's", async () => {
    const state = { w: zeros([2], "bfloat16") };
    const dtypeIn = async (name, value) => (await open(await savePickle(name, dict(value)))).tensor("w").dtype;
    expect(await dtypeIn("a.pdparams", state)).toBe("bfloat16");
    expect(await dtypeIn("a.pkl", { ...state, [NAME_TABLE]: dict({ w: "w" }) })).toBe("bfloat16");
    expect(await dtypeIn("a.pkl", state)).toBe("uint16");
  });

  test("is refused wherever it is cut short", async () => {
    const bytes = fs.readFileSync(fixture("paddle/file-static").source);
    for (let length = 0; length < bytes.length; length++) {
      const error = await refusal(readPaddleFile(memoryBytes(bytes.subarray(0, length))));
      expect(error.message, `at ${length}`).toMatch(/truncated/);
    }
  });

  test("in the binary format is refused by name", async () => {
    expect(
      (await refusal(open(saveBytes("weight", Buffer.from(`${"00".repeat(16)}0400000008051001`, "hex"))))).message,
    ).toMatch(/use_binary_format/);
  });

  test("keeps its internal names when it is written again", async () => {
    const output = path.join(scratch(), "out.pdopt");
    const { source } = fixture("paddle/file-optimizer");
    await convert(source, output, { sync });
    const [before, after] = await Promise.all([source, output].map((file) => open(file, { raw: true })));
    expect(after.get(NAME_TABLE)).toEqual(before.get(NAME_TABLE));
    expect((await open(source)).objects.has(`${NAME_TABLE}.linear_0.w_0_moment1_0`)).toBe(false);
  });
});

describe("a distributed folder", () => {
  function rewriteMetadata(folder, change) {
    const file = path.join(folder, "0.metadata");
    const tensors = parseMetadata(fs.readFileSync(file));
    fs.writeFileSync(file, pickleMetadata(tensors.flatMap(change)));
  }

  test("names all its missing ranks", async () => {
    const folder = copyOfFixture("paddle/splits");
    for (const rank of [1, 3]) fs.rmSync(path.join(folder, `${rank}_0.distcp`));
    expect((await refusal(toSafetensors(folder))).message).toMatch(/ranks 1, 3 are missing/);
  });

  test("takes a replica where a file is lost", async () => {
    const folder = copyOfFixture("paddle/replicas");
    fs.rmSync(path.join(folder, "0_0.distcp"));
    fs.truncateSync(path.join(folder, "3_0.distcp"), 100);
    const output = path.join(scratch(), "out.safetensors");
    await convert(folder, output, { include: ["pairs"], sync });
    expect(await describeTensors(output)).toEqual({ pairs: fixture("paddle/replicas").tensors.pairs });
  });

  test.each([
    ["shape", (piece) => ({ ...piece, size: [7, 1], offset: [0, 0], globalShape: [7, 1] }), /says float32 \[7, 1\]/],
    ["dtype", (piece) => ({ ...piece, dtype: "int32" }), /says int32/],
    ["global shape", (piece) => ({ ...piece, globalShape: [9] }), /no stored piece covers \[7:9\]/],
    ["offset", (piece) => ({ ...piece, offset: [1] }), /\[1:8\] is no part of \[7\]/],
  ])("is refused if its metadata has another %s than its data", async (_, change, message) => {
    const folder = copyOfFixture("paddle/splits");
    rewriteMetadata(folder, (it) => (it.name === "replicated" ? { ...it, pieces: it.pieces.map(change) } : it));
    expect(await refusal(toSafetensors(folder))).toMatchObject({
      tensor: "replicated",
      reason: expect.stringMatching(message),
    });
  });

  test("opens with a warning, and does not convert, if its metadata does not list all tensors", async () => {
    const folder = copyOfFixture("paddle/splits");
    rewriteMetadata(folder, (it) => (it.name === "scalar" ? [] : it));
    expect((await open(folder)).warnings).toEqual([expect.stringMatching(/does not list.*scalar/)]);
    expect((await refusal(convert(folder, path.join(scratch(), "out.safetensors")))).message).toMatch(/scalar.*misfit/);
  });

  test("with several ids lets one be chosen", async () => {
    const { source } = fixture("paddle/several-ids");
    const scalar = async (options) => (await (await open(source, options)).tensor("scalar").read()).data[0];
    expect([await scalar({}), await scalar({ iteration: 1 })]).toEqual([13.5, 3.5]);
    expect((await refusal(scalar({ iteration: 2 }))).message).toMatch(/only 1, 11/);
  });
});

describe("optimizer state", () => {
  const rolesIn = async (name) =>
    Object.fromEntries(
      (await openSnapshot(await locate(fixture(name).source))).entries.map((it) => [it.name, it.role]),
    );

  test("is told from weights when sharded", async () => {
    expect(await rolesIn("paddle/flattened")).toMatchObject({
      "linear.weight": { kind: "weight" },
      "linear.weight.w_0": { kind: "optimizer", parameter: "linear.weight", state: "param" },
      "linear.weight.moment2_0": { kind: "optimizer", parameter: "linear.weight", state: "exp_avg_sq" },
      "linear.weight.beta1_pow_acc_0": { kind: "optimizer" },
    });
  });

  test("follows its weight through rules", async () => {
    const { source } = fixture("paddle/flattened");
    const output = path.join(scratch(), "out");
    const rules = [{ transpose: "linear.weight", to: "fc.weight" }];
    expect((await convert(source, output, { to: "paddle", rules, sync })).warnings).toEqual([]);
    const shapes = Object.entries(await describeTensors(output)).map(([name, { shape }]) => `${name} ${shape}`);
    expect(shapes.sort()).toEqual([
      "cube 3,4,5",
      "fc.weight 6,5",
      "fc.weight.beta1_pow_acc_0 1",
      "fc.weight.moment1_0 6,5",
      "fc.weight.moment2_0 6,5",
      "fc.weight.w_0 6,5",
    ]);
  });

  test("is all that a .pdopt file holds", async () => {
    expect(new Set(Object.values(await rolesIn("paddle/file-optimizer")).map(({ kind }) => kind))).toEqual(
      new Set(["optimizer"]),
    );
  });
});

describe("writing", () => {
  test.each(fixtureNames("paddle/"))("%s is cut for 3 ranks", async (name) => {
    const { source, tensors } = fixture(name);
    const output = path.join(scratch(), "out");
    await convert(source, output, { to: "paddle", ranks: 3, sync });
    expect(fs.readdirSync(output)).toEqual(["0.metadata", "0_0.distcp", "1_0.distcp", "2_0.distcp"]);
    expect(await describeTensors(output)).toEqual(tensors);
  });

  test.each([
    ["uint16", "out"],
    ["float8_e8m0fnu", "out"],
    ["float8_e4m3fn", "out.pdparams"],
  ])("refuses %s in %s, which Paddle would misread", async (dtype, name) => {
    const source = await saveTorch(path.join(scratch(), "in.pt"), { w: zeros([2], dtype) });
    const error = await refusal(convert(source, path.join(scratch(), name), { to: "paddle", allow: ["untransposed"] }));
    expect(error).toMatchObject({ code: "unsupported", tensor: "w" });
  });

  test("transposes nothing by guess, and says so", async () => {
    const source = await saveTorch(path.join(scratch(), "in.pt"), { "linear.weight": counting([2, 3]) });
    const output = path.join(scratch(), "out.pdparams");
    expect((await refusal(convert(source, output))).message).toMatch(/\[in, out\].*rules.*untransposed/);
    await convert(source, output, { sync, allow: ["untransposed"] });
    expect(await describeTensors(output)).toEqual(await describeTensors(source));
    for (const to of ["hf", "dcp"] as const)
      expect((await refusal(convert(output, path.join(scratch(), "out"), { to }))).hint).toContain("untransposed");
    const merged = await convert(output, path.join(scratch(), "merged.safetensors"), { sync });
    expect(merged.warnings).toEqual([expect.stringMatching(/\[in, out\]/)]);
  });
});
