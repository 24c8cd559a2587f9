// Real Megatron-Core loads what we write, holds the same state, and trains on as the original run did.
import path from "node:path";
import { afterAll, describe, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { describeTensors, expectTensorsAmong, fixture, pick, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { pythonModule } from "./support/python.ts";

const megatron = pythonModule("megatron_judge.py");
afterAll(megatron.close);

/** bfloat16 sums round differently in each layout. Zeroed moments move the loss further. */
const TOLERANCE = 0.01;

const SMALL = `--hidden-size 8 --ffn-hidden-size 12 --num-attention-heads 4 --vocab-size 30 --make-vocab-size-divisible-by 8
  --normalization RMSNorm --position-embedding-type rope --disable-bias-linear`;
const MOE = `--num-experts 4 --moe-ffn-hidden-size 6 --moe-token-dispatcher-type allgather --swiglu
  --moe-router-load-balancing-type none --untie-embeddings-and-output-weights`;
const ZERO = "--use-distributed-optimizer --bf16";

const ranksOf = ({ tp = 1, pp = 1, dp = 1 }) => ({ ranks: tp * pp * dp });
const largestGap = (a, b) => Math.max(...a.map((loss, step) => Math.abs(loss - b[step])));

const originals = new Map();

/** A fixture, with the losses of its run's next three steps: the run is made again from its seed. */
async function original(name, seed) {
  const { folder, source, tensors } = fixture(`megatron/${name}`);
  const { flags, layout } = readJson(path.join(folder, "megatron.json"));
  if (!originals.has(name)) originals.set(name, await megatron.call("train", { flags, layout, seed }, ranksOf(layout)));
  return { source, tensors, flags, losses: originals.get(name).losses };
}

/** Converts, and loads the result with the flags that the conversion printed. */
async function convertAndLoad(source, flags, options, more = {}) {
  const checkpoint = path.join(scratch(), "run");
  const { warnings } = await convert(source, checkpoint, { ...options, sync: false });
  // The judge imitates Transformer Engine's names, and cannot run it. No shell removes the quotes.
  const printed = /^load it in Megatron with (.*)/m
    .exec(warnings.join("\n"))[1]
    .replace(/--transformer-impl \S+|\(.*?\)|'/g, "");
  const keywords = { checkpoint, flags: `${flags} ${printed}`, layout: {}, ...more };
  return { checkpoint, ...(await megatron.call("resume", keywords, ranksOf(options))) };
}

function expectResumed(loaded, { tensors, losses }, tolerance = TOLERANCE) {
  expectTensorsAmong(loaded.tensors, tensors);
  expect(loaded).toMatchObject({ iteration: 2, samples: 24 });
  expect(largestGap(loaded.losses, losses)).toBeLessThan(tolerance);
}

describe("resumes", () => {
  test.each([
    ["dist-tp2-pp2-dp-reshardable", 4, { to: "megatron", tp: 4, pp: 1, dp: 1 }],
    ["dist-tp2-pp2-dp-reshardable", 4, { to: "megatron-torch", tp: 1, pp: 2, dp: 1 }],
    ["torch-tp2-pp2-dp2", 10, { to: "megatron", tp: 1, pp: 4, dp: 1 }],
    ["torch-pp2-vpp2-tied", 13, { to: "megatron-torch", tp: 2, pp: 1, dp: 1 }],
    ["torch-gpt2-tp2-plain-adam", 14, { to: "megatron", tp: 1, pp: 2, dp: 1 }],
    ["torch-gpt2-tp2-plain-adam", 14, { to: "megatron-torch", tp: 1, pp: 2, dp: 1 }],
    ["torch-tp2-pp2-dp2", 10, { to: "megatron-torch", tp: 1, pp: 2, dp: 1, pipelineLayout: "Et|t|tt|L" }],
    ["torch-tp2-pp2-dp2", 10, { to: "megatron", tp: 1, pp: 2, dp: 1, pipelineLayout: "Et*3|tL" }],
    ["dist-moe-ep2", 6, { to: "megatron", ep: 1, dp: 1 }],
    ["dist-moe-ep2", 6, { to: "megatron-torch", ep: 4, dp: 4 }],
    ["torch-moe-ep2", 15, { to: "megatron", ep: 4, dp: 4 }],
    ["torch-moe-ep2", 15, { to: "megatron-torch", ep: 1, dp: 1 }],
    ["layerwise-dp2", 16, { to: "megatron-torch", dp: 3 }],
    ["layerwise-dp2", 16, { to: "megatron", dp: 1 }],
    ["dist-muon-dp2", 7, { to: "megatron", dp: 2 }],
    ["dist-muon-dp2", 7, { to: "megatron-torch", dp: 1 }],
    ["dist-v012-tp2-dp2-model-space", 9, { to: "megatron", tp: 1, dp: 1 }],
  ])("%s (seed %i) as %j", async (name, seed, options) => {
    const run = await original(name, seed);
    expectResumed(await convertAndLoad(run.source, run.flags, options), run);
  });

  test("per-rank files, after a trip through torch_dist", async () => {
    const run = await original("torch-tp2-pp2-dp2", 10);
    const middle = path.join(scratch(), "middle");
    await convert(run.source, middle, { to: "megatron", tp: 4, pp: 1, sync: false });
    expectResumed(await convertAndLoad(middle, run.flags, { to: "megatron-torch", tp: 1, pp: 2, vpp: 2, dp: 1 }), run);
  });

  test("not with zeroed moments", async () => {
    const run = await original("dist-moe-ep2", 6);
    const loaded = await convertAndLoad(
      run.source,
      run.flags,
      { to: "megatron", ep: 1, dp: 1 },
      { zero_moments: true },
    );
    expect(largestGap(loaded.losses, run.losses)).toBeGreaterThan(2 * TOLERANCE);
  });
});

test("a float32 run goes on to 1e-4, but not with zeroed moments, and goes on in bfloat16", async () => {
  const source = path.join(scratch(), "source");
  const flags = `${SMALL} --swiglu --num-layers 4 --use-distributed-optimizer`;
  const layout = { tp: 2, pp: 2 };
  const run = await megatron.call("train", { flags, layout, seed: 1, save: source }, ranksOf(layout));
  const loaded = await convertAndLoad(source, flags, { to: "megatron", tp: 1, pp: 4 });
  expectResumed(loaded, run, 1e-4);
  const zeroed = await convertAndLoad(source, flags, { to: "megatron", tp: 1, pp: 1 }, { zero_moments: true });
  expect(largestGap(zeroed.losses, run.losses)).toBeGreaterThan(3e-3);

  // The float32 weights become the masters of a bfloat16 job.
  const mixed = await convertAndLoad(source, flags, { to: "megatron-torch", tp: 1, pp: 1, dtype: "bfloat16" });
  expectResumed(mixed, { ...run, tensors: pick(run.tensors, (name) => name.startsWith("optimizer.")) });
});

test.each([{ tp: 2 }, { to: "megatron-torch", dtype: "bfloat16" }])(
  "a bfloat16 run of Megatron-FSDP has every master and moment in Megatron's own optimizer, as %j",
  async (options) => {
    const { source, tensors } = fixture("megatron-fsdp/dp2");
    const flags = `${SMALL} ${ZERO} --num-layers 1 --num-attention-heads 2 --vocab-size 14 --swiglu --te-names
      --untie-embeddings-and-output-weights`;
    const loaded = await convertAndLoad(source, flags, { to: "megatron", dp: 1, ...options }, { steps: 1 });
    const isState = (name) => name.startsWith("optimizer.state.");
    expect(pick(loaded.tensors, isState)).toEqual(pick(tensors, isState));
    expect(loaded).toMatchObject({ iteration: 2, samples: 24 });
  },
);

test("loads weights alone as a release", async () => {
  const { folder, source, tensors } = fixture("megatron/nemo2-llama");
  const { flags } = readJson(path.join(folder, "megatron.json"));
  const loaded = await convertAndLoad(source, flags, { to: "megatron", tp: 2 }, { weights_only: true, steps: 0 });
  expectTensorsAmong(loaded.tensors, tensors);
});

describe("reads what Megatron saves, and writes it for Megatron again", () => {
  test.each([
    [
      "uneven stages, tied",
      `${ZERO} --num-layers 3 --decoder-first-pipeline-num-layers 1 --qk-layernorm`,
      { pp: 2 },
      "torch_dist",
    ],
    [
      "flat expert state",
      `${ZERO} ${MOE} --num-layers 2 --moe-shared-expert-intermediate-size 4`,
      { pp: 2, ep: 2, dp: 2 },
      "torch_dist",
    ],
    ["dense and MoE layers", `${ZERO} ${MOE} --num-layers 2 --moe-layer-freq 2`, { ep: 2, dp: 2 }, "torch_dist"],
    [
      "experts with a TP of their own",
      `${ZERO} ${MOE} --num-layers 1 --expert-tensor-parallel-size 1`,
      { tp: 2, ep: 2 },
      "torch",
    ],
    ["float32, decoupled rates", "--num-layers 1 --decoupled-lr 0.02 --decoupled-min-lr 0.002", { tp: 2 }, "torch"],
    [
      "layer-wise experts",
      `${ZERO} ${MOE} --num-layers 1 --optimizer muon --no-use-layer-wise-param-layout`,
      { ep: 2, dp: 4 },
      "torch",
    ],
  ])("%s", async (_, model, layout, format) => {
    const source = path.join(scratch(), "source");
    const flags = `${SMALL} ${model} --ckpt-format ${format}`;
    const run = await megatron.call("train", { flags, layout, seed: 1, save: source }, ranksOf(layout));
    expectTensorsAmong(await describeTensors(source), run.tensors);
    const to = format === "torch" ? "megatron" : "megatron-torch";
    const loaded = await convertAndLoad(source, flags, { to, ...layout });
    expectResumed(loaded, run);
  });
});
