// Megatron-Bridge resumes from the step in `latest_train_state.pt`, and by Megatron's tracker only if that file is missing.
import fs from "node:fs";
import { expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { locate } from "../../src/storage/locate.ts";
import { stagingName } from "../../src/storage/staging/files.ts";
import { moveForgottenTracker, stageTracker } from "../../src/storage/staging/tracker.ts";
import { saveTorch, tensorOf } from "../support/checkpoints.ts";
import { FIXTURES } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

/** Both are at step 2. */
const [BRIDGE, MEGATRON] = ["trainers/bridge", "megatron/torch-dp2"].map((name) => `${FIXTURES}/${name}/checkpoint`);
const [TRACKER, LATEST] = ["latest_checkpointed_iteration.txt", "latest_train_state.pt"];
const OPTIONS = { to: "megatron", tp: 1, overwrite: true, sync: false } as const;

async function runAt(step: number): Promise<string> {
  const run = scratch();
  fs.mkdirSync(`${run}/iter_000000${step}`);
  await saveTorch(`${run}/${LATEST}`, { step: tensorOf(Float32Array.of(step), []) });
  fs.writeFileSync(`${run}/${TRACKER}`, String(step));
  return run;
}

const trackers = (run: string) =>
  [TRACKER, LATEST].map((name) =>
    fs.existsSync(`${run}/${name}`) ? fs.readFileSync(`${run}/${name}`, "latin1") : null,
  );

test.each([
  ["names a step that has Bridge's files", BRIDGE, fs.readFileSync(`${BRIDGE}/iter_0000002/train_state.pt`, "latin1")],
  ["gives way to Megatron's for a step that lacks them", MEGATRON, null],
])("Bridge's tracker %s", async (_, source, latest) => {
  const run = await runAt(1);
  await convert(source, run, OPTIONS);
  expect(trackers(run)).toEqual(["2", latest]);
});

test.each([TRACKER, LATEST])("a run that is further on by %s stays there", async (name) => {
  const run = await runAt(5);
  if (name === LATEST) fs.rmSync(`${run}/${TRACKER}`);
  const before = trackers(run);
  const { warnings } = await convert(BRIDGE, run, OPTIONS);
  expect(warnings.join()).toMatch(new RegExp(`${name} stays at 5.* remove ${LATEST}`));
  expect(trackers(run)).toEqual(before);
});

async function stagingIn(run: string) {
  const place = await locate(run);
  const folder = place.child(stagingName("iter_0000002", "key"));
  fs.mkdirSync(folder.path);
  return { target: place.child("iter_0000002"), folder, kind: "folder", sync: false } as const;
}

test.each([
  ["new", "1"],
  [null, "1"],
  ["new", "3"],
  [null, "3"],
])("after a crash, Bridge's tracker becomes %s only if the run, now at %s, has not moved on", async (latest, now) => {
  const run = await runAt(1);
  const [staging, [, before]] = [await stagingIn(run), trackers(run)];
  const second = { name: LATEST, bytes: latest ? Buffer.from(latest) : undefined };
  await stageTracker(staging, { name: TRACKER, text: "2", second });
  fs.writeFileSync(`${run}/${TRACKER}`, now);
  await moveForgottenTracker(staging);
  expect(trackers(run)).toEqual(now === "1" ? ["2", latest] : [now, before]);
});

test("a stored move that knows only one tracker is still finished", async () => {
  const run = await runAt(1);
  const staging = await stagingIn(run);
  fs.writeFileSync(`${staging.folder.path}/tracker`, "2");
  fs.writeFileSync(`${staging.folder.path}/tracker.json`, `{"version":1,"name":"${TRACKER}","replaces":"1"}`);
  await moveForgottenTracker(staging);
  expect(trackers(run)[0]).toBe("2");
});
