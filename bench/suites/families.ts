import fs from "node:fs";
import path from "node:path";
import { restitch } from "../../test/support/cli.ts";
import { convert, cp, python } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";

const llama = python("megatron_llama.py");
const TO_MEGATRON = ["--to", "megatron", "--tp", "2", "--pp", "2"];

const published: Input = { name: "W1-hf", make: (folder) => llama.call("make", { folder }) };

const imported: Input = {
  name: "W1-megatron",
  async make(folder) {
    await published.make(folder);
    const [checkpoint, source] = ["checkpoint", "hf"].map((name) => path.join(folder, name));
    fs.renameSync(checkpoint, source);
    restitch("convert", source, checkpoint, "--no-sync", ...TO_MEGATRON);
    fs.rmSync(source, { recursive: true });
  },
};

const job = (name: string, input: Input, flags: string[]): Job => ({
  name,
  input,
  ours: convert(...flags),
  against: [{ peer: cp, atMost: 1.3 }],
  peakMegabytes: 200,
  check: ({ folder, output }) => llama.call("check", { folder, output, form: flags[1] }),
});

export default [
  job("W1 from hf to megatron, TP 2, PP 2", published, TO_MEGATRON),
  job("W1 from megatron, TP 2, PP 2, to hf", imported, ["--to", "hf"]),
] satisfies Job[];
