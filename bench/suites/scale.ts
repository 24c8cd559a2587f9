import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { execute } from "../../src/engine/execute.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { dataFileName, dcpDataFile, dcpIndexFile, type Item } from "../../src/formats/dcp/write.ts";
import { open } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import { tensorOver } from "../../src/tensor/tensor.ts";
import { convert, cp, python, restitch } from "../harness/contenders.ts";
import type { Input, Job } from "../harness/job.ts";

const scale = python("scale.py");
const [TENSORS, RANKS, ROWS, COLUMNS] = [420, 4, 5632, 2048];

/** 19.4 GB of W1's largest layer matrices. Each chunk is a different window on one block of random bytes. */
const TEN_TIMES_W1: Input = {
  name: "ten-times-W1",
  temporary: true,
  async make(folder) {
    const bytes = memoryBytes(randomBytes(ROWS * COLUMNS * 4));
    const source = { kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size } as const;
    const shares = Array.from({ length: RANKS }, (_, rank) => {
      const items = Array.from({ length: TENSORS }, (_, index): Item => {
        const value = tensorOver(source, [ROWS / RANKS, COLUMNS], index * RANKS + rank);
        const name = `layers.${index}.weight`;
        return {
          kind: "chunk",
          name,
          path: [name],
          value,
          offset: [(rank * ROWS) / RANKS, 0],
          globalShape: [ROWS, COLUMNS],
        };
      });
      return dcpDataFile(dataFileName(rank), items);
    });
    const plan = planFiles([...shares.map(({ file }) => file), dcpIndexFile(shares.map(({ index }) => index))]);
    await execute(plan, ({ name, size }) =>
      localStorage.create(path.join(folder, "checkpoint", name), size, { sync: true }),
    );
  },
};

/** Only its index has content, so only that is warmed. */
const MOE_671B: Input = { name: "sparse-671B", make: (folder) => scale.call("sparse_moe", { folder }), sparse: true };

export default [
  {
    name: "Ten times W1 to safetensors",
    input: TEN_TIMES_W1,
    ours: convert("--to", "safetensors"),
    against: [{ peer: cp, atMost: 1.3 }],
    peakMegabytes: 150,
    maxRuns: 2,
    async check({ source, output }) {
      const [before, after] = await Promise.all([open(source), open(output)]);
      assert(fs.statSync(output).size > TENSORS * ROWS * COLUMNS * 4);
      for (const name of [0, TENSORS >> 1, TENSORS - 1].map((index) => `layers.${index}.weight`)) {
        const [a, b] = await Promise.all([before, after].map((checkpoint) => checkpoint.tensor(name).read()));
        assert(Buffer.from(a.data.buffer).equals(Buffer.from(b.data.buffer)), `${name} differs`);
      }
    },
  },
  {
    name: "`inspect` of a 671B MoE from 2,048 ranks",
    input: MOE_671B,
    ours: restitch(({ source }) => ["inspect", source]),
    against: [{ peer: scale.peer("torch's `read_metadata`", "read_index") }],
    maxRuns: 1,
    check: async (_, { stdout }) => assert.match(stdout, /2,048 ranks, 671B parameters/),
  },
  {
    name: "Planning it to `hf`",
    input: MOE_671B,
    ours: convert("--to", "hf", "--dry-run"),
    against: [],
    maxRuns: 1,
    check: async (_, { stdout }) => assert.match(stdout, /hf, \d+ files, 1.34 TB/),
  },
] satisfies Job[];
