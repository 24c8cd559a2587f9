// A published model, from the real Hub to real Megatron and back.
import path from "node:path";
import { afterAll, expect, test } from "vitest";
import { start } from "../support/cli.ts";
import { describeTensors, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { distance, fromArgs, withPrintedFlags } from "./support/logits.ts";
import { pythonModule } from "./support/python.ts";

const MODEL = "distilbert/distilgpt2";
/** For float32, and logits of up to about 100. */
const TOLERANCE = 1e-3;

const [hf, megatron, clients] = ["families_hf.py", "families_megatron.py", "hub_cache.py"].map((it) =>
  pythonModule(it),
);
afterAll(() => Promise.all([hf.close(), megatron.close(), clients.close()]));

test("DistilGPT2 imports in one command, has its logits in Megatron, and exports to the same tensors", async () => {
  const home = scratch();
  const cache = path.join(home, "hub");
  const restitch = async (...args) => {
    const { status, stdout, stderr } = await start([...args, "--json"], { HF_HUB_CACHE: cache, RESTITCH_CACHE: home })
      .ended;
    expect(status, stderr).toBe(0);
    return JSON.parse(stdout);
  };
  const { path: imported, warnings } = await restitch("import", `hf://${MODEL}`);

  // transformers takes the download for its own.
  expect(await clients.call("parameters", { source: MODEL, cache })).toBe(81_912_576);
  const original = await clients.call("snapshot", { source: MODEL, cache });

  const { vocab_size, n_positions } = readJson(path.join(original, "config.json"));
  // The judge's own number of positions would win over the checkpoint's.
  const flags = `${fromArgs(withPrintedFlags(imported, warnings), vocab_size)} --max-position-embeddings ${n_positions}`;
  const { tokens, logits } = await megatron.call("logits", { checkpoint: imported, flags, rows: 1 }, { ranks: 1 });
  const unpadded = logits.flat().flatMap((token) => token.slice(0, vocab_size));
  expect(distance(unpadded, await hf.call("logits", { folder: original, tokens }))).toBeLessThan(TOLERANCE);

  const exported = path.join(home, "exported");
  await restitch("convert", imported, exported, "--to", "hf");
  // The published file also holds the causal masks, which are no weights.
  const weights = Object.entries(await describeTensors(original)).filter(([name]) => !name.endsWith(".attn.bias"));
  expect(await describeTensors(exported)).toEqual(Object.fromEntries(weights));
  const encoded = (source) => clients.call("tokens", { source, text: "A stitch in time<|endoftext|>" });
  expect(await encoded(exported)).toEqual(await encoded(original));
});
