import { convert, cp, python } from "../harness/contenders.ts";
import type { Job } from "../harness/job.ts";

const paddle = python("paddle_merge.py", { environment: "paddle" });

export default [
  {
    name: "1 GB of Paddle shards to safetensors",
    input: { name: "paddle-shards", make: (folder) => paddle.call("make", { folder }) },
    ours: convert("--to", "safetensors"),
    against: [{ peer: cp }, { peer: paddle.peer("Paddle's merge", "merge"), speedup: 3 }],
    peakMegabytes: 200,
    check: ({ folder, output }) => paddle.call("check", { folder, output }),
  },
] satisfies Job[];
