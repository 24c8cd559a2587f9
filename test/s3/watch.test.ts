import { afterAll, beforeAll, expect, test } from "vitest";
import { verify, watch } from "../../src/index.ts";
import { makeRun } from "../runs/support.ts";
import { startMemoryS3 } from "./memory-server.ts";
import { BUCKET, environmentFor } from "./server.ts";

let store;
beforeAll(async () => {
  store = await startMemoryS3();
  Object.assign(process.env, environmentFor(store.endpoint));
});
afterAll(() => store.stop());

test("watch exports to a bucket and from one, and skips what is there", async () => {
  const [run, copy, exports] = [await makeRun([1, 2]), `s3://${BUCKET}/run`, `s3://${BUCKET}/exports`];
  const statuses = async (from, into, to) =>
    (await watch(from, into, { to, once: true })).steps.map(({ status }) => status);
  expect(await statuses(run, copy, "dcp")).toEqual(["converted", "converted"]);
  expect(await statuses(run, copy, "dcp")).toEqual(["skipped", "skipped"]);
  expect(await statuses(copy, exports, "torch")).toEqual(["converted", "converted"]);
  expect(await statuses(copy, exports, "torch")).toEqual(["skipped", "skipped"]);
  expect((await verify(`${exports}/iter_0000002`)).ok).toBe(true);
});
