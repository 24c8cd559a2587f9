import fs from "node:fs";
import { cp, python, restitch } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";
import { W1 } from "../harness/workloads.ts";

const torch = python("quantize.py");
const FLAGS = ["--no-sync", "--to", "hf", "--dtype", "bfloat16", "--quantize", "fp8"];
const CONFIG = {
  model_type: "llama",
  architectures: ["LlamaForCausalLM"],
  num_hidden_layers: 8,
  hidden_size: 2048,
  intermediate_size: 5632,
  num_attention_heads: 32,
  num_key_value_heads: 4,
  vocab_size: 32000,
};

export default [
  {
    name: "W1 to hf, quantized to float8",
    input: W1,
    ours: restitch(({ source, output }) => {
      fs.writeFileSync(`${output}.json`, JSON.stringify(CONFIG));
      return ["convert", source, output, ...FLAGS, "--config", `${output}.json`];
    }),
    against: [{ peer: cp }, { peer: torch.peer("torch's load, `Fp8Quantize` and save", "quantize"), speedup: 4 }],
    peakMegabytes: 150,
    check: ({ source, output }) => torch.call("check", { source, output }),
  },
] satisfies Job[];
