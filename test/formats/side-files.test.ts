// Checkpoints as they are after people, editors, Git and the Hub's cache have had them.
import fs from "node:fs";
import path from "node:path";
import { pathToFileURL } from "node:url";
import { describe, expect, test } from "vitest";
import { convert, diff, latest, open, verify } from "../../src/index.ts";
import { refusal } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensors, fixture, sha256 } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const TRACKER = "latest_checkpointed_iteration.txt";
const RULES = 'rules:\n  - rename: model.*\n    to: "模型.*"\n';

const rewrite = (file, change) => fs.writeFileSync(file, change(fs.readFileSync(file, "utf8")));
const convertTo = async (to, source, options = {}) => {
  const output = path.join(scratch(), "out");
  await convert(source, output, { to, sync: false, ...options });
  return output;
};

describe("saved with a BOM, CRLF and trailing spaces", () => {
  const resave = (text) => `\ufeff${text}\n\n`.replaceAll("\n", " \t\r\n");

  test.each([
    ["run-dir/two-iterations", TRACKER],
    ["deepspeed/zero1_fp32_dp2", "latest"],
    ["hf/llama-sharded", "model.safetensors.index.json"],
    ["megatron/nemo2-llama", "context/model.yaml"],
  ])("%s reads its %s", async (name, file) => {
    const source = copyOfFixture(name);
    rewrite(path.join(source, file), resave);
    expectTensors(await describeTensors(source), fixture(name).tensors);
    expect((await verify(source)).findings).toEqual([]);
  });

  test("a config is understood, and written as Python can read it", async () => {
    const source = copyOfFixture("hf/llama-sharded");
    const config = JSON.parse(fs.readFileSync(`${source}/config.json`, "utf8"));
    rewrite(`${source}/config.json`, resave);
    await convertTo("megatron", source, { dryRun: true });
    expect(JSON.parse(fs.readFileSync(`${await convertTo("hf", source)}/config.json`, "utf8"))).toEqual(config);
  });

  test("rules apply", async () => {
    const rules = path.join(scratch(), "rules.yaml");
    fs.writeFileSync(rules, resave(RULES));
    expect((await open(fixture("hf/llama-sharded").source, { rules })).tensors.has("模型.norm.weight")).toBe(true);
  });
});

test("Infinity and NaN in a config are read and kept", async () => {
  const [source, member] = [copyOfFixture("hf/llama-sharded"), '"time_step_limit": [-Infinity, Infinity, NaN, "NaN"],'];
  rewrite(`${source}/config.json`, (text) => text.replace("{", `{${member}`));
  expect((await verify(source)).findings).toEqual([]);
  expect(fs.readFileSync(`${await convertTo("hf", source)}/config.json`, "utf8")).toContain(member);
});

test.each([
  ["run-dir/two-iterations", TRACKER],
  ["hf/llama-sharded", "config.json"],
])("%s with its %s in UTF-16 is refused as such", async (name, file) => {
  const source = copyOfFixture(name);
  rewrite(path.join(source, file), (text) => Buffer.from(`\ufeff${text}`, "utf16le"));
  expect((await refusal(convertTo("hf", source))).message).toContain(`${file}: it is not UTF-8`);
});

test("a slip in JSON is named with its file", async () => {
  const source = copyOfFixture("hf/llama-sharded");
  fs.writeFileSync(`${source}/config.json`, '{"model_type": "llama",}');
  expect((await refusal(convertTo("hf", source))).message).toMatch(/config.json: it is not valid JSON .*position 23/);
});

test.each([
  ["r", /config says "4"/],
  ["lora_alpha", /lora_alpha is "\d+", and should be a number/],
])("an adapter's %s in quotes is named as the fault", async (key, message) => {
  const adapter = copyOfFixture("hf/peft-lora");
  rewrite(`${adapter}/adapter_config.json`, (text) => text.replace(new RegExp(`(?<="${key}": )\\d+`), '"$&"'));
  expect((await refusal(convertTo("peft", adapter))).message).toMatch(message);
});

test.each(["my run (1) [a]{b}*", "модель 模型 مدل 🙂", "100% #1?&'\"$x", " e\u0301 "])(
  "a folder called %j",
  async (name) => {
    const { source, tensors } = fixture("run-dir/two-iterations");
    const run = path.join(scratch(), name);
    fs.cpSync(source, run, { recursive: true });
    await convert(pathToFileURL(run).href, `${run}/${name}`, { to: "dcp", ranks: 2, sync: false });
    expectTensors(await describeTensors(`${run}/${name}`), tensors);
    expect((await latest(run)).path).toBe(`${run}/iter_0000010`);
  },
);

describe("the Hub's cache", () => {
  const { source, tensors } = fixture("hf/llama-sharded");
  function cached() {
    const root = path.join(scratch(), "models--org--llama");
    const snapshot = `${root}/snapshots/${"a".repeat(40)}`;
    for (const folder of [`${root}/blobs`, `${root}/refs`, snapshot]) fs.mkdirSync(folder, { recursive: true });
    fs.writeFileSync(`${root}/refs/main`, path.basename(snapshot));
    for (const name of fs.readdirSync(source)) {
      fs.copyFileSync(`${source}/${name}`, `${root}/blobs/${sha256(name)}`);
      fs.symlinkSync(`../../blobs/${sha256(name)}`, `${snapshot}/${name}`);
    }
    return { root, snapshot };
  }

  test("is read through its links, and what is written has none", async () => {
    const { snapshot } = cached();
    expect((await verify(snapshot)).findings).toEqual([]);
    const output = await convertTo("hf", snapshot, { config: `${snapshot}/config.json` });
    expect((await diff(output, source)).equal).toBe(true);
    expect(fs.lstatSync(`${output}/generation_config.json`).isFile()).toBe(true);
  });

  test("is opened at a model's folder, whose main revision is read", async () => {
    const { root } = cached();
    fs.cpSync(fixture("hf/gpt2-tied").source, `${root}/snapshots/${"b".repeat(40)}`, { recursive: true });
    expectTensors(await describeTensors(root), tensors);
    expect((await verify(root)).findings).toEqual([]);
  });

  test("with a blob gone names the shard", async () => {
    const [{ root, snapshot }, shard] = [cached(), "model-00002-of-00004.safetensors"];
    fs.rmSync(`${root}/blobs/${sha256(shard)}`);
    expect(await refusal(open(snapshot))).toMatchObject({ file: `${snapshot}/${shard}`, code: "damaged" });
  });
});

test.each([
  ["hf/llama-sharded", /00002-of/],
  ["hf/bin-sharded", /\.bin$/],
  ["dcp/fsdp2-tp-llama", /__1_0.distcp/],
  ["dcp/fsdp2-tp-llama", /\.metadata$/],
  ["dcp/hf-writer-sharded", /\.safetensors$/],
  ["megatron/dist-moe-ep2", /\.distcp$/],
  ["megatron/torch-dp2", /\.pt$/],
  ["deepspeed/zero3_fp32_dp3", /optim_states/],
  ["deepspeed/universal_from_zero2", /fp32\.pt$/],
  ["per-rank/fsdp2-ws4-tied", /\.pt$/],
  ["paddle/splits", /\.distcp$/],
  ["torch-save/views", /\.pt$/],
  ["paddle/file-nested", /\.pdparams$/],
])("a Git LFS pointer in %s, in place of %s, is named as such", async (name, pattern) => {
  const source = copyOfFixture(name);
  const folder = fs.statSync(source).isFile() ? path.dirname(source) : source;
  for (const file of fs.readdirSync(folder, { recursive: true }).filter((it) => pattern.test(it)))
    fs.writeFileSync(
      `${folder}/${file}`,
      `version https://git-lfs.github.com/spec/v1\noid sha256:${sha256("")}\nsize 4096\n`,
    );
  expect((await refusal(convertTo("torch", source))).message).toMatch(/Git LFS pointer.*git lfs pull/);
  expect((await verify(source)).findings.map(({ reason }) => reason).join()).toContain("Git LFS pointer");
});
