import path from "node:path";
import { expect, test } from "vitest";
import { TARGETS } from "../../src/formats/registry.ts";
import { attempt, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const [run, hf, megatron] = ["run-dir/two-iterations", "hf/llama-gqa", "megatron/dist-tp2-pp2-dp-reshardable"].map(
  (name) => fixture(name).source,
);
const OUT = "OUT";

test.each([
  ["no format", ["convert", run, OUT], /Pass --to with one of .*safetensors/],
  ["a format under another name", ["convert", run, OUT, "--to", "huggingface"], /one of .*\bhf\b/],
  ["an existing destination", ["convert", run, hf, "--to", "hf"], /Pass --overwrite/],
  ["a flag of another format", ["convert", run, OUT, "--to", "dcp", "--tp", 2], /goes with --to megatron/],
  ["an impossible degree", ["convert", megatron, OUT, "--to", "megatron", "--tp", 3], /would work: --tp 1, 2, 4/],
  ["part of a name for a pattern", ["convert", run, OUT, "--to", "torch", "--include", "lm_head"], /add \*/],
  ["a name without its prefix", ["show", run, "lm_head.weight"], /Did you mean "model.lm_head.weight"/],
  ["one file of a folder", ["inspect", path.join(hf, "config.json")], /Give its folder/],
  ["a Hub name without its scheme", ["inspect", "some-org/some-model"], /write hf:\/\/some-org\/some-model/],
  ["a step that is not there", ["inspect", run, "--iteration", 7], /--iteration 10/],
  ["a misspelt command", ["covert"], /Did you mean convert/],
])("%s is answered with what to do", (_, args, advice) => {
  const { status, stderr } = attempt(...args.map((arg) => (arg === OUT ? path.join(scratch(), "out") : arg)));
  expect(stderr).toMatch(advice);
  expect(status).toBe(2);
});

test("convert --help names every format", () => {
  const described = /--to <format>(.*?)--iteration/s.exec(restitch("convert", "--help"))[1];
  expect(described.split(/[\s,;]+/)).toEqual(expect.arrayContaining(Object.keys(TARGETS)));
});
