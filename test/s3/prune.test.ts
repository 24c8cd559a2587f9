import fs from "node:fs";
import { expect, onTestFinished, test } from "vitest";
import { prune } from "../../src/index.ts";
import { makeRun } from "../runs/support.ts";
import { startMemoryS3 } from "./memory-server.ts";
import { BUCKET, environmentFor } from "./server.ts";

test("prune goes by an object's time: an unfinished step goes once it is old", async () => {
  const store = await startMemoryS3();
  onTestFinished(store.stop);
  Object.assign(process.env, environmentFor(store.endpoint));
  const run = `s3://${BUCKET}/run`;
  const folder = await makeRun([1, 2, 3, 4]);
  for (const name of fs.readdirSync(folder, { recursive: true })) {
    if (fs.statSync(`${folder}/${name}`).isFile()) store.put(`run/${name}`, fs.readFileSync(`${folder}/${name}`));
  }
  for (const step of [1, 2]) store.objects.delete(`run/iter_000000${step}/.metadata`);
  for (const [key, object] of store.objects) if (key.includes("iter_0000001")) object.time = new Date(0);

  expect((await prune(run, { keep: 1 })).removed.map(({ iteration }) => iteration)).toEqual([1, 3]);
  const left = new Set([...store.objects.keys()].map((key) => key.split("/")[1]));
  expect([...left].sort()).toEqual(["iter_0000002", "iter_0000004", "latest_checkpointed_iteration.txt"]);
});
