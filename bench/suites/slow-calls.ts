// A file system on which every call takes 1 ms, as on NFS or Lustre. `strace` adds the delay, to both sides alike.
import assert from "node:assert/strict";
import os from "node:os";
import path from "node:path";
import { convert, diff } from "../../src/index.ts";
import { counting, saveSafetensors } from "../../test/support/checkpoints.ts";
import { CLI } from "../../test/support/cli.ts";
import { timeProcess } from "../harness/contenders.ts";
import type { Contender, Input, Job, Paths } from "../harness/job.ts";

const CALLS = [
  "openat,close,statx,newfstatat,fstat,getdents64",
  "pread64,preadv,pwrite64,pwritev,copy_file_range,fallocate",
  "mkdir,mkdirat,rename,renameat2,unlink",
].join();
const DELAY = ["-f", "--seccomp-bpf", "-o", os.devNull, `--trace=${CALLS}`, `--inject=${CALLS}:delay_enter=1000`];
const [TENSORS, ROWS, COLUMNS] = [100, 128, 1024];

const original = (folder: string): string => path.join(folder, "original.safetensors");

/** 64 files of 100 chunks of 8 KiB. */
const SMALL_CHUNKS: Input = {
  name: "small-chunks",
  async make(folder) {
    const tensors = Array.from({ length: TENSORS }, (_, index) => [`w${index}`, counting([ROWS, COLUMNS], index)]);
    await saveSafetensors(original(folder), Object.fromEntries(tensors));
    await convert(original(folder), path.join(folder, "checkpoint"), { to: "dcp", ranks: 64 });
  },
};

function slowed(name: string, command: (paths: Paths) => string[]): Contender {
  return { name, run: async (paths) => timeProcess("strace", [...DELAY, ...command(paths)]) };
}

const ours = (args: (paths: Paths) => string[]) =>
  slowed("restitch", (paths) => [process.execPath, CLI, ...args(paths)]);
const against = [{ peer: slowed("`cp -r`", ({ source, output }) => ["cp", "-r", source, output]), atMost: 3 }];

export default [
  {
    name: "convert at 1 ms a call",
    input: SMALL_CHUNKS,
    ours: ours(({ source, output }) => ["convert", source, output, "--to", "safetensors", "--no-sync"]),
    against,
    async check({ folder, output }) {
      const { equal, compared } = await diff(original(folder), output);
      assert.deepEqual([equal, compared], [true, TENSORS]);
    },
  },
  {
    name: "verify at 1 ms a call",
    input: SMALL_CHUNKS,
    ours: ours(({ source }) => ["verify", source, "--json"]),
    against,
    check: async (_, { stdout }) => assert.equal(JSON.parse(stdout).checksummedBytes, TENSORS * ROWS * COLUMNS * 4),
  },
] satisfies Job[];
