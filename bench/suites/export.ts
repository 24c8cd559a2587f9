import path from "node:path";
import { cp, python, restitch } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const experts = python("experts_export.py");
const FLAGS = ["--no-sync", "--to", "hf", "--config"];

export default [
  {
    name: "A 2 GB mixture of experts from dcp to hf",
    input: { name: "experts-dcp", make: (folder) => experts.call("make", { folder }, { ranks: 4 }) },
    ours: restitch(({ folder, source, output }) => ["convert", source, output, ...FLAGS, path.join(folder, "base")]),
    against: [{ peer: cp, atMost: 1.3 }],
    peakMegabytes: 150,
    check: ({ output }) => experts.call("check", { output }),
  },
] satisfies Job[];
