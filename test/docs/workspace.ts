// A folder that holds the checkpoints which the docs name, with the commands they call on its PATH.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { environment } from "../interop/support/environment.ts";
import { CLI } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { LAUNCHERS, torchrunOf } from "../support/launchers.ts";
import { scratch } from "../support/scratch.ts";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));

const copy = (from, to) => fs.cpSync(from, to, { recursive: true });
const copyOf = (name) => (to) => copy(fixture(name).source, to);
const LLAMA = "run-dir/two-iterations";

export const INPUTS = {
  "runs/llama": copyOf(LLAMA),
  "runs/megatron": copyOf("megatron/dist-tp2-pp2-dp-reshardable"),
  "runs/moe": copyOf("megatron/dist-moe-ep2"),
  "runs/zero3": copyOf("deepspeed/trainer_zero3"),
  "runs/verl/global_step_40/actor": copyOf("per-rank/fsdp2-ws4-tied"),
  "runs/paddle": copyOf("paddle/splits"),
  "runs/flax": (to) => copy(path.join(fixture("orbax/scanned").folder, "checkpoint"), to),
  "configs/flax"(to) {
    const sizes = { num_hidden_layers: 3, hidden_size: 8, num_attention_heads: 4, intermediate_size: 12 };
    const config = { model_type: "llama", architectures: ["LlamaForCausalLM"], vocab_size: 20, ...sizes };
    fs.mkdirSync(to, { recursive: true });
    fs.writeFileSync(path.join(to, "config.json"), JSON.stringify(config));
  },
  "models/llama"(to) {
    // Beside runs/llama, it is that run's base model, so that its config fits the run's weights.
    if (!fs.existsSync(path.join(to, "../../runs/llama"))) return copyOf("hf/llama-gqa")(to);
    const { source, folder } = fixture(LLAMA);
    execFileSync(process.execPath, [CLI, "convert", source, to, "--to", "hf", "--config", folder], { stdio: "pipe" });
  },
  "models/qwen3": copyOf("hf/qwen3"),
  "models/nemo": copyOf("megatron/nemo2-llama"),
  nodes(to) {
    const { source } = fixture("dcp/fsdp2-llama-adamw");
    for (const [index, file] of fs.readdirSync(source).entries()) {
      copy(path.join(source, file), path.join(to, `${index % 2}`, "step-500", file));
    }
  },
};

const quoted = (words) => words.map((word) => `'${word}'`).join(" ");

/** Makes the inputs that `page` mentions, and returns where and how to run its commands. */
export async function workspaceFor(page) {
  const cwd = scratch();
  for (const [name, make] of Object.entries(INPUTS)) if (page.includes(name)) make(path.join(cwd, name));
  for (const [, text, name] of page.matchAll(/```yaml\n(# (\S+\.yaml)\n.*?)```/gs)) {
    fs.writeFileSync(path.join(cwd, name), text);
  }
  const bin = path.join(cwd, "node_modules", ".bin");
  fs.mkdirSync(bin, { recursive: true });
  fs.symlinkSync(ROOT, path.join(cwd, "node_modules", "restitch"));
  const commands = {
    restitch: [process.execPath, CLI],
    mpirun: LAUNCHERS["Open MPI"],
    torchrun: torchrunOf(await environment("torch")),
  };
  for (const [name, words] of Object.entries(commands)) {
    fs.writeFileSync(path.join(bin, name), `#!/bin/sh\nexec ${quoted(words)} "$@"\n`, { mode: 0o755 });
  }
  const caches = { HF_HOME: path.join(cwd, "hf"), RESTITCH_CACHE: path.join(cwd, "cache") };
  return {
    cwd,
    env: { ...process.env, ...caches, FORCE_COLOR: "0", PATH: `${bin}${path.delimiter}${process.env.PATH}` },
  };
}
