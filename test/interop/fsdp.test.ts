import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { restitch } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";
import { fixture } from "./support/fixtures.ts";
import { pythonModule } from "./support/python.ts";

const MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

const python = pythonModule("fsdp.py");
afterAll(python.close);

function convert(source, ...flags) {
  const output = path.join(scratch(), "output");
  restitch("convert", source, output, "--no-sync", ...flags);
  return output;
}

describe(`${MODEL}, trained a step under FSDP2 on 4 ranks`, () => {
  let folder, pretrained, checkpoint, logits_file, trained;

  beforeAll(async () => {
    folder = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-test-"));
    checkpoint = path.join(folder, "checkpoint");
    logits_file = path.join(folder, "logits.pt");
    pretrained = await python.call("download", { name: MODEL });
    trained = await python.call("train", { pretrained, checkpoint, logits_file }, { ranks: 4 });
  });
  afterAll(() => fs.rmSync(folder, { recursive: true, force: true }));

  test("loads in transformers with the same weights, logits and tokenizer", async () => {
    const exported = convert(checkpoint, "--to", "hf", "--config", pretrained);
    const loaded = await python.call("load_pretrained", { folder: exported, logits_file });
    expect(loaded.complaints).toEqual({});
    expect(loaded.weights).toEqual(trained.weights);
    expect(loaded.logitError).toBeLessThan(1e-4);
    const tokens = await python.call("tokenize", { folder: pretrained });
    expect(await python.call("tokenize", { folder: exported })).toEqual(tokens);
  });

  test("has other logits than before the step, so the comparison can fail", async () => {
    const untrained = await python.call("load_pretrained", { folder: pretrained, logits_file });
    expect(untrained.logitError).toBeGreaterThan(1);
  });

  test("resumes on 3 ranks with identical weights, moments, options and step", async () => {
    const resharded = convert(checkpoint, "--to", "dcp", "--ranks", 3);
    const name = "optimizer.state.model.embed_tokens.weight.exp_avg";
    expect(await python.call("chunks_as_saved", { checkpoint: resharded, name })).toEqual([
      ["__0_0.distcp", 0],
      ["__1_0.distcp", 16384],
      ["__2_0.distcp", 32768],
    ]);
    const resumed = await python.call("resume", { pretrained, checkpoint: resharded }, { ranks: 3 });
    expect(resumed.state).toEqual(trained.state);
    expect(resumed.nextLoss).toBeCloseTo(trained.nextLoss, 3);
  });
});

test("a release made from a pretrained model passes a strict dcp.load, with its tie restored", async () => {
  const pretrained = await python.call("download", { name: MODEL });
  const run = convert(pretrained, "--to", "dcp", "--release");
  const { tracker, loaded, wanted } = await python.call("load_release", { pretrained, run }, { ranks: 2 });
  expect(tracker).toBe("release");
  expect(loaded).toEqual(wanted);
  expect(loaded["lm_head.weight"].sha256).toBe(loaded["model.embed_tokens.weight"].sha256);
});

describe("a sharded export loads in transformers as the original does", () => {
  async function expectSameModel(exported, original) {
    expect(fs.readdirSync(exported).filter((file) => file.endsWith(".safetensors")).length).toBeGreaterThan(1);
    const loaded = await python.call("load_pretrained", { folder: exported });
    expect(loaded.complaints).toEqual({});
    expect(loaded).toEqual(await python.call("load_pretrained", { folder: fixture(original).source }));
  }
  const SHARDED = ["--to", "hf", "--max-shard-size", "8KB"];

  test.each(["hf/llama-gqa", "hf/bin-sharded", "hf/gpt2-tied", "hf/mixtral"])("from %s", async (name) => {
    await expectSameModel(convert(fixture(name).source, ...SHARDED), name);
  });

  test("from a checkpoint that stores a tied weight twice", async () => {
    const { folder, source } = fixture("dcp/fsdp2-qwen3-tied");
    await expectSameModel(convert(source, ...SHARDED, "--config", path.join(folder, "config.json")), "hf/qwen3");
  });
});
