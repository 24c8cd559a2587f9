import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { execute } from "../../src/engine/execute.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { dataFileName, dcpDataFile, dcpIndexFile, type Item } from "../../src/formats/dcp/write.ts";
import { diff, open } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import { tensorOver } from "../../src/tensor/tensor.ts";
import { convert, cp, python, restitch, timeProcess } from "../harness/contenders.ts";
import type { Contender, Input, Job } from "../harness/job.ts";
import { holdsWorkload, W3 } from "../harness/workloads.ts";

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

const cutFor128 = convert("--to", "dcp", "--ranks", "128");

const W3_ON_128_RANKS: Input = {
  name: "W3-on-128-ranks",
  async make(folder) {
    const original = path.join(folder, "original");
    await W3.make(folder);
    fs.renameSync(path.join(folder, "checkpoint"), original);
    await cutFor128.run({ folder, source: original, output: path.join(folder, "checkpoint") });
    fs.rmSync(original, { recursive: true });
  },
};

const gzipIndex: Contender = {
  name: "`gzip -1` of the index",
  run: async ({ source }) => timeProcess("sh", ["-c", 'gzip -1 < "$0/.metadata" > /dev/null', source]),
};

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
    against: [{ peer: gzipIndex, atMost: 2.5 }, { peer: scale.peer("torch's `read_metadata`", "read_index") }],
    peakMegabytes: 400,
    maxRuns: 5,
    check: async (_, { stdout }) => assert.match(stdout, /2,048 ranks, 671B parameters/),
  },
  {
    name: "Planning it to `hf`",
    input: MOE_671B,
    ours: convert("--to", "hf", "--dry-run"),
    against: [{ peer: gzipIndex, atMost: 2.5 }],
    peakMegabytes: 400,
    maxRuns: 5,
    check: async (_, { stdout }) => assert.match(stdout, /hf, \d+ files, 1.34 TB/),
  },
  {
    name: "W3 to dcp on 16 ranks",
    input: W3,
    ours: convert("--to", "dcp", "--ranks", "16"),
    against: [{ peer: cp }],
    peakMegabytes: 200,
    check: holdsWorkload("dcp"),
  },
  {
    name: "W3 cut into 491,520 chunks",
    input: W3,
    ours: cutFor128,
    against: [],
    maxRuns: 2,
    // torch takes minutes to load so many.
    check: async ({ source, output }) => assert((await diff(source, output)).equal),
  },
  {
    name: "`verify` of 491,520 chunks",
    input: W3_ON_128_RANKS,
    ours: restitch(({ source }) => ["verify", source, "--json"]),
    against: [],
    maxRuns: 2,
    check: async (_, { stdout = "" }) => assert.equal(JSON.parse(stdout).checksummedBytes, 3840 * 128 * 128 * 4),
  },
] satisfies Job[];
