import fs from "node:fs";
import path from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { convert, importCheckpoint, open, prepareCheckpoint, registerImporter, verify } from "../../src/index.ts";
import { filesIn, startHub } from "../hub/server.ts";
import { refusal } from "../support/checkpoints.ts";
import { start } from "../support/cli.ts";
import { describeTensors, expectTensors, fixture, readJson, sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const LLAMA = fixture("hf/llama-gqa");
const TOKENIZER = Buffer.from('{"model": {}}');
const FILES = filesIn(LLAMA.source).set("tokenizer.json", TOKENIZER);
const MODEL = "hf://org/llama";

async function hubWithLlama() {
  const started = await startHub();
  return { ...started, commit: started.publish("org/llama", FILES) };
}

const hashesIn = (folder) => Array.from(filesIn(folder), ([name, content]) => [name, sha256(content)]).sort();

const imported = (options = {}, source = MODEL) => importCheckpoint(source, { sync: false, ...options });

async function expectLlama(checkpoint) {
  const output = `${scratch()}/hf`;
  await convert(checkpoint, output, { to: "hf", sync: false });
  expectTensors(await describeTensors(output), LLAMA.tensors);
  return output;
}

test("a model goes to the cache as Megatron's, with its tokenizer, and is found there again", async () => {
  const { importCache } = await hubWithLlama();
  expect((await imported({ dryRun: true })).cached).toBe(false);
  expect(fs.existsSync(importCache)).toBe(false);

  const first = await imported();
  expect(first).toMatchObject({ from: "hf", to: "megatron", cached: false });
  expect(fs.readdirSync(importCache)).toEqual([path.basename(first.path)]);
  expect((await verify(first.path)).ok).toBe(true);
  expect(fs.readFileSync(`${await expectLlama(first.path)}/tokenizer.json`)).toEqual(TOKENIZER);

  expect(await imported()).toEqual({ ...first, cached: true });
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  expect(await imported()).toMatchObject({ path: first.path, cached: true });
});

test("the cache goes by the commit, and by the options that change the result", async () => {
  const { publish, commit } = await hubWithLlama();
  const { path: first } = await imported();
  expect((await imported({ threads: 1, tp: 1 }, `${MODEL}@${commit}`)).path).toBe(first);
  const paths = [first];
  for (const options of [{ tp: 2 }, { dtype: "float16" }, { tokenizer: false }, { to: "safetensors" }])
    paths.push((await imported(options)).path);
  publish("org/llama", new Map([...FILES, ["tokenizer.json", Buffer.from("{}")]]));
  paths.push((await imported()).path);
  expect(new Set(paths).size).toBe(paths.length);
});

test("a local source is known however it is spelt, and imported again once it or its rules change", async () => {
  await startHub();
  const [source, rules] = [scratch(), `${scratch()}/rules.yaml`];
  fs.cpSync(LLAMA.source, source, { recursive: true });
  await imported({}, source);
  expect((await imported({}, path.relative(".", source))).cached).toBe(true);
  fs.utimesSync(`${source}/model.safetensors`, 1, 1);
  expect((await imported({}, source)).cached).toBe(false);
  for (const name of ["a", "b"]) {
    fs.writeFileSync(rules, `- { rename: model.norm.weight, to: ${name} }`);
    expect((await open((await imported({ to: "torch", rules }, source)).path)).tensors.has(name)).toBe(true);
  }
});

test("only a whole result is a hit", async () => {
  await hubWithLlama();
  const { path: folder } = await imported();
  const whole = hashesIn(folder);
  const inside = [".import.json", ".metadata", "__0_0.distcp", "tokenizer.json"].map((name) => `release/${name}`);
  for (const name of [...inside, "latest_checkpointed_iteration.txt"]) {
    if (name.endsWith(".distcp")) fs.truncateSync(`${folder}/${name}`, 10);
    else fs.rmSync(`${folder}/${name}`);
    expect((await imported()).cached, name).toBe(false);
    expect(hashesIn(folder)).toEqual(whole);
  }
});

test("an output is reused by the same import, and replaced only by --overwrite, once the new one is whole", async () => {
  await hubWithLlama();
  const output = `${scratch()}/out`;
  await imported({ output, afterImport: ({ addFile }) => addFile("notes/a.txt", "a") });
  const old = hashesIn(`${output}/release`);
  expect((await refusal(imported({ output, tp: 2 }))).code).toBe("exists");

  const failing = () => {
    expect(hashesIn(`${output}/release`)).toEqual(old);
    throw new Error("the hook failed");
  };
  await expect(imported({ output, tp: 2, overwrite: true, afterImport: failing })).rejects.toThrow("the hook failed");
  expect(hashesIn(`${output}/release`)).toEqual(old);

  expect((await imported({ output, tp: 2, overwrite: true })).cached).toBe(false);
  expect(fs.existsSync(`${output}/release/notes`)).toBe(false);
  expect(await imported({ output, tp: 2 })).toMatchObject({ path: output, cached: true });
  expect((await imported({ output, tp: 2, overwrite: true })).cached).toBe(false);
  await expectLlama(output);
  expect(fs.readdirSync(path.dirname(output))).toEqual(["out"]);

  fs.writeFileSync(`${output}/release/thesis.tex`, "");
  expect((await refusal(imported({ output, overwrite: true }))).message).toMatch(/thesis\.tex/);
});

describe("hooks", () => {
  test("the tokenizer can be turned off, and is then not fetched", async () => {
    const { hub } = await hubWithLlama();
    const { path: folder, omitted } = await imported({ tokenizer: false });
    expect(fs.readdirSync(`${folder}/release`)).not.toContain("tokenizer.json");
    expect(omitted).toContainEqual(expect.objectContaining({ name: "tokenizer.json" }));
    expect(hub.requests.filter(({ url, range }) => url.endsWith("tokenizer.json") && range)).toEqual([]);
    expect((await imported({}, LLAMA.source)).warnings).toContain("no tokenizer was found to bring along");
  });

  test("the user's runs once, after the tokenizer's, and before anything appears", async () => {
    const { commit } = await hubWithLlama();
    const calls = [];
    const afterImport = ({ source, path: folder, addFile }) => {
      calls.push([source, fs.existsSync(`${folder}/release`)]);
      addFile("tokenizer.json", "mine");
    };
    await imported({ afterImport });
    const { path: folder, files } = await imported({ afterImport });
    expect(calls).toEqual([[`${MODEL}@${commit}`, false]]);
    expect(fs.readFileSync(`${folder}/release/tokenizer.json`, "utf8")).toBe("mine");
    expect(files).toContainEqual({ name: "release/tokenizer.json", bytes: 4 });
  });

  test("one cannot write outside the checkpoint, nor over it", async () => {
    await hubWithLlama();
    const output = `${scratch()}/out`;
    for (const name of ["../x", "/x", ".metadata", "common.pt"]) {
      const error = await refusal(imported({ output, afterImport: ({ addFile }) => addFile(name, "") }));
      expect(error.message).toMatch(/a hook cannot add/);
    }
    expect(fs.existsSync(`${output}/release`)).toBe(false);
  });

  test("of several ranks, the one that commits runs them", async () => {
    await hubWithLlama();
    const rank = (number) => imported({ tp: 2, distributed: { rank: number, worldSize: 2 } });
    expect((await rank(1)).pendingRanks).toEqual([0]);
    const { path: folder } = await rank(0);
    expect(fs.readFileSync(`${folder}/release/tokenizer.json`)).toEqual(TOKENIZER);
    expect(await imported({ tp: 2 })).toMatchObject({ path: folder, cached: true });
  });
});

describe("several at once", () => {
  test("calls and processes download and convert once between them", async () => {
    const { cdn } = await hubWithLlama();
    const runs = [0, 1].map(async () => JSON.parse((await start(["import", MODEL, "--json"]).ended).stdout));
    const results = await Promise.all([...runs, imported(), imported()]);
    expect(results.filter(({ cached }) => !cached)).toHaveLength(1);
    expect(new Set(results.map((result) => result.path)).size).toBe(1);
    const whole = `bytes=0-${FILES.get("model.safetensors").length - 1}`;
    expect(cdn.requests.filter(({ range }) => range === whole)).toHaveLength(1);
    await expectLlama(results[0].path);
  });

  test("a live process's lock is waited for, and a dead one's is not", async () => {
    const { cdn, importCache } = await hubWithLlama();
    const stalled = new Promise((resolve) => {
      const whole = `bytes=0-${FILES.get("model.safetensors").length - 1}`;
      cdn.fault = ({ headers }) => headers.range === whole && (resolve(undefined) ?? true);
    });
    const holder = start(["import", MODEL]);
    onTestFinished(() => void holder.child.kill("SIGKILL"));
    await stalled;
    cdn.fault = undefined;
    await expect(imported({ signal: AbortSignal.timeout(300) })).rejects.toMatchObject({ name: "TimeoutError" });

    holder.child.kill("SIGKILL");
    await holder.ended;
    const { path: folder } = await imported();
    await expectLlama(folder);
    expect([fs.readdirSync(importCache), fs.readdirSync(folder).length]).toEqual([[path.basename(folder)], 2]);
  });

  test("a lock from another machine holds until its heartbeat stops", async () => {
    await hubWithLlama();
    const folder = scratch();
    const holder = `${folder}/.out.lock/1.1.token.another-machine`;
    fs.mkdirSync(path.dirname(holder));
    fs.writeFileSync(holder, "");
    const options = { output: `${folder}/out` };
    await expect(imported({ ...options, signal: AbortSignal.timeout(300) })).rejects.toThrow(/timeout/);
    fs.utimesSync(holder, 1, 1);
    await imported(options);
    expect(fs.readdirSync(folder)).toEqual(["out"]);
  });
});

describe("importers", () => {
  const register = (importer) => onTestFinished(registerImporter(importer));

  test("a scheme of one's own, with a default source and default options", async () => {
    await startHub();
    expect((await refusal(imported({}, "zoo://llama-gqa"))).message).toMatch(/no importer takes.*hf:\/\//);
    const resolve = (source) => fixture(source.replace("zoo://", "hf/")).source;
    register({ scheme: "zoo", defaultSource: "zoo://llama-gqa", resolve, options: { to: "dcp" } });
    const { path: folder, to } = await imported({}, "zoo://");
    expect(to).toBe("dcp");
    await expectLlama(folder);
    expect((await imported({ to: "hf" }, "zoo://qwen3")).to).toBe("hf");
  });

  test("one for a family takes only the models whose config names it", async () => {
    await hubWithLlama();
    register({ scheme: "file", family: "llama", options: { to: "hf" } });
    const formats = [];
    for (const source of [LLAMA.source, fixture("hf/qwen3").source, MODEL])
      formats.push((await imported({ dryRun: true }, source)).to);
    expect(formats).toEqual(["hf", "megatron", "megatron"]);
  });

  test("each built-in family has a default model", async () => {
    const { publish } = await startHub();
    publish("meta-llama/Llama-3.2-1B", FILES);
    await expectLlama((await imported({ family: "llama" }, "hf://")).path);
    expect((await refusal(imported({}, "hf://"))).message).toMatch(/`family` with one of llama, /);
    expect((await refusal(imported({ family: "yak" }, "hf://"))).message).toMatch(/no importer takes yak.*qwen3/);
  });
});

test("a distributed checkpoint is prepared already, and anything else is imported", async () => {
  const { importCache } = await hubWithLlama();
  const [dcp, megatron] = [fixture("dcp/fsdp2-qwen3-tied").source, `${scratch()}/megatron`];
  await convert(LLAMA.source, megatron, { to: "megatron", sync: false });
  for (const source of [dcp, megatron]) expect(await prepareCheckpoint(source)).toBe(source);
  expect(fs.existsSync(importCache)).toBe(false);

  const { path: cached } = await imported();
  for (const source of [MODEL, "org/llama"]) expect(await prepareCheckpoint(source)).toBe(cached);
  for (const [source, to] of [[LLAMA.source], [megatron, "dcp"]] as const) {
    const prepared = await prepareCheckpoint(source, { to, sync: false });
    expect([path.dirname(prepared), (await open(prepared)).format]).toEqual([importCache, to ?? "megatron"]);
  }
  expect((await refusal(prepareCheckpoint(`${scratch()}/absent`))).code).toBe("not-found");
});

test("the command prints the path alone", async () => {
  await hubWithLlama();
  const output = `${scratch()}/out`;
  const { status, stdout, stderr } = await start(["import", MODEL, "--output", output, "--no-tokenizer", "--tp", 2])
    .ended;
  expect([status, stdout, stderr]).toEqual([0, `${output}\n`, expect.stringContaining("imported as megatron")]);
  expect(readJson(`${output}/release/.import.json`).files.map(({ name }) => name)).not.toContain("tokenizer.json");
});
