import assert from "node:assert/strict";
import fs from "node:fs/promises";
import path from "node:path";
import { fixture } from "../../test/interop/support/fixtures.ts";
import { bareNode, restitch } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const { source } = fixture("dcp/fsdp2-llama-adamw");

export default [
  {
    name: "inspect a small checkpoint",
    input: { name: "small", make: (folder) => fs.cp(source, path.join(folder, "checkpoint"), { recursive: true }) },
    ours: restitch((paths) => ["inspect", paths.source]),
    against: [{ peer: bareNode, atMost: 4.5 }],
    check: async (_, { stdout }) => assert.match(stdout, /embed_tokens\.weight/),
  },
] satisfies Job[];
