import assert from "node:assert/strict";
import path from "node:path";
import { dict, float, tuple } from "../../src/encodings/pickle/values.ts";
import { execute } from "../../src/engine/execute.ts";
import { planFiles, textFile } from "../../src/engine/plan.ts";
import { writeMegatronTorch } from "../../src/formats/megatron/write-ranks.ts";
import { entryAt } from "../../src/state/entry.ts";
import { Report } from "../../src/state/report.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import { cast, tensorOver } from "../../src/tensor/tensor.ts";
import { CLI } from "../../test/support/cli.ts";
import { convert, cp, timeNode } from "../harness/contenders.ts";
import type { Input, Job, Paths } from "../harness/job.ts";

const [HIDDEN, FFN, HEADS, GROUPS, VOCABULARY, LAYERS] = [1536, 4096, 16, 4, 15872, 4];

function llamaShapes(): [string, number[]][] {
  const layer = {
    "self_attention.linear_proj.weight": [HIDDEN, HIDDEN],
    "self_attention.linear_qkv.layer_norm_weight": [HIDDEN],
    "self_attention.linear_qkv.weight": [((HEADS + 2 * GROUPS) * HIDDEN) / HEADS, HIDDEN],
    "mlp.linear_fc1.layer_norm_weight": [HIDDEN],
    "mlp.linear_fc1.weight": [2 * FFN, HIDDEN],
    "mlp.linear_fc2.weight": [HIDDEN, FFN],
  };
  const layers = Array.from({ length: LAYERS }, (_, at) =>
    Object.entries(layer).map(([name, shape]): [string, number[]] => [`decoder.layers.${at}.${name}`, shape]),
  );
  return [
    ["embedding.word_embeddings.weight", [VOCABULARY, HIDDEN]],
    ...layers.flat(),
    ["decoder.final_layernorm.weight", [HIDDEN]],
    ["output_layer.weight", [VOCABULARY, HIDDEN]],
  ];
}

/** Every row is a different window on one pool of noise. */
function snapshot() {
  const bytes = memoryBytes(Float32Array.from({ length: 2 ** 17 }, (_, at) => Math.sin(at * at)));
  const pool = { kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size } as const;
  let start = 0;
  const noise = (shape: number[]) => tensorOver(pool, shape, start++, shape.length === 2 ? [5, 1] : [1]);
  const entries = llamaShapes().flatMap(([parameter, shape]) => {
    const states = { param: noise(shape), exp_avg: noise(shape), exp_avg_sq: noise(shape) };
    return [
      entryAt([parameter], cast(states.param, "bfloat16"), { kind: "weight", parameter }),
      ...Object.entries(states).map(([state, tensor]) =>
        entryAt(["optimizer", parameter, state], tensor, { kind: "optimizer", parameter, state }),
      ),
    ];
  });
  const args = dict({ num_layers: LAYERS, hidden_size: HIDDEN, num_attention_heads: HEADS });
  const options = dict({ lr: 0.001, betas: tuple(0.9, 0.95), weight_decay: float(0) });
  return {
    format: "memory",
    origin: "memory",
    entries: [...entries, entryAt(["args"], args, { kind: "other" })],
    sideFiles: new Map(),
    optimizer: { step: 100, groups: [{ parameters: [], options }] },
  };
}

/** A Llama of 148 million parameters with its distributed optimizer: 2.07 GB of per-rank files at TP 2 and PP 2. */
const TP2_PP2: Input = {
  name: "megatron-tp2-pp2",
  async make(folder) {
    const output = await writeMegatronTorch(snapshot(), {
      options: { tp: 2, pp: 2 },
      report: new Report(),
      reading: {},
    });
    assert(output.kind === "run");
    const files = output.files.map((file) => ({ ...file, name: `${output.step}/${file.name}` }));
    await execute(planFiles([...files, textFile(output.tracker.name, output.tracker.text)]), ({ name, size }) =>
      localStorage.create(path.join(folder, "checkpoint", name), size, { sync: false }),
    );
  },
};

async function holdsSource({ source, output }: Paths): Promise<void> {
  const hashes = (checkpoint: string) =>
    Object.entries<{ sha256: string }>(
      JSON.parse(timeNode([CLI, "inspect", checkpoint, "--hash", "--json"]).stdout).tensors,
    )
      .map(([name, { sha256 }]) => `${name} ${sha256}`)
      .sort();
  assert.deepEqual(hashes(output), hashes(source));
}

export default ["megatron", "megatron-torch"].map((to) => ({
  name: `TP2 PP2 to TP4 PP1 as ${to}`,
  input: TP2_PP2,
  ours: convert("--to", to, "--tp", "4", "--pp", "1"),
  against: [{ peer: cp, atMost: 1.5 }],
  peakMegabytes: 200,
  check: holdsSource,
})) satisfies Job[];
