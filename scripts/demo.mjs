// `npm start`: looks into a small checkpoint that real FSDP2 saved, and converts it.
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";

const sample = "test/fixtures/dcp/fsdp2-llama-adamw";
const scratch = fs.mkdtempSync(path.join(os.tmpdir(), "restitch-demo-"));

function restitch(...args) {
  console.log(`\n$ restitch ${args.join(" ")}`);
  execFileSync(process.execPath, ["dist/bin/restitch.cjs", ...args], { stdio: "inherit" });
}

try {
  restitch("inspect", `${sample}/checkpoint`);
  restitch("convert", `${sample}/checkpoint`, `${scratch}/dcp`, "--to", "dcp", "--ranks", "2");
  restitch("convert", `${sample}/checkpoint`, `${scratch}/hf`, "--to", "hf", "--config", sample, "--dtype", "bfloat16");
  restitch("inspect", `${scratch}/hf`);
} finally {
  fs.rmSync(scratch, { recursive: true });
}
