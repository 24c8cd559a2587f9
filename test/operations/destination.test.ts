// Whatever happens, the source is untouched, and the destination is either as it was or whole.
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, test } from "vitest";
import { convert } from "../../src/index.ts";
import { contentOf, counting, refusal, saveDcp, sparseSafetensors } from "../support/checkpoints.ts";
import { CLI } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";

const FILE = { to: "safetensors" };
const FOLDER = { to: "dcp", ranks: 2 };
const RUN = { to: "dcp", release: true };
const EACH_KIND = [FILE, FOLDER, RUN].map((options) => ({ ...options, sync: false }));

/** A folder with two different checkpoints in it. */
async function setUp() {
  const root = scratch();
  const source = await saveDcp(path.join(root, "source"), { model: { w: counting([64, 64]) } });
  const older = await saveDcp(path.join(root, "older"), { model: { w: counting([8, 8], 5) } });
  return { root, source, older, target: path.join(root, "target") };
}

async function refusedHarmlessly(root, job) {
  const before = contentOf(root);
  const error = await refusal(job());
  expect(contentOf(root)).toEqual(before);
  return error;
}

describe.each(EACH_KIND)("with %o", (options) => {
  test("an existing target needs overwrite, and is then replaced whole", async () => {
    const { root, source, older, target } = await setUp();
    await convert(source, target, options);
    const fresh = contentOf(root);
    fs.rmSync(target, { recursive: true });
    await convert(older, target, { ...options, ranks: options.to === "dcp" ? 3 : undefined });
    expect((await refusedHarmlessly(root, () => convert(source, target, options))).code).toBe("exists");
    await convert(source, target, { ...options, overwrite: true });
    expect(contentOf(root)).toEqual(fresh);
  });

  test("a dry run writes nothing, and reports what a real one does", async () => {
    const { root, source, target } = await setUp();
    const before = contentOf(root);
    const planned = await convert(source, target, { ...options, dryRun: true });
    expect(contentOf(root)).toEqual(before);
    expect(await convert(source, target, options)).toEqual(planned);
  });

  test("an abort keeps the old target", async () => {
    const { root, source, older, target } = await setUp();
    await convert(older, target, options);
    const [before, controller] = [contentOf(root), new AbortController()];
    const stopping = { signal: controller.signal, onProgress: () => controller.abort() };
    await expect(convert(source, target, { ...options, ...stopping, overwrite: true })).rejects.toMatchObject({
      name: "AbortError",
    });
    expect(contentOf(root)).toEqual(before);
  });

  test("what someone else puts there meanwhile is not replaced", async () => {
    const { source, target } = await setUp();
    const theirs = options.to === "safetensors" ? target : path.join(target, "thesis.tex");
    const onProgress = () => {
      fs.mkdirSync(path.dirname(theirs), { recursive: true });
      fs.writeFileSync(theirs, "years of work");
    };
    expect((await refusal(convert(source, target, { ...options, onProgress }))).code).toBe("exists");
    expect(fs.readFileSync(theirs, "utf8")).toBe("years of work");
  });

  test("the source, its parent and a link to it are refused", async () => {
    const { root, source, target } = await setUp();
    fs.symlinkSync(source, target);
    for (const place of [source, root, target, `${source}/../source/`, path.join(source, ".metadata")])
      await refusedHarmlessly(root, () => convert(source, place, { ...options, overwrite: true }));
  });

  test("a folder of other things is never replaced", async () => {
    const { root, source, target } = await setUp();
    fs.mkdirSync(target);
    fs.writeFileSync(path.join(target, "thesis.tex"), "years of work");
    fs.writeFileSync(path.join(target, ".notes.restitch-flags"), "not a staging folder");
    await refusedHarmlessly(root, () => convert(source, target, { ...options, overwrite: true }));
  });

  test("a pipe or a device is never replaced", async () => {
    const { source, target } = await setUp();
    execFileSync("mkfifo", [target]);
    expect((await refusal(convert(source, target, { ...options, overwrite: true }))).reason).toContain("a pipe");
    expect(fs.statSync(target).isFIFO()).toBe(true);
  });
});

test("a target that the source's files link into is refused", async () => {
  const { root, source, target } = await setUp();
  fs.mkdirSync(target);
  for (const name of fs.readdirSync(source)) fs.symlinkSync(path.join(source, name), path.join(target, name));
  await refusedHarmlessly(root, () => convert(target, source, { ...FOLDER, overwrite: true }));
  await refusedHarmlessly(root, () => convert(target, `${target}/__0_0.distcp`, { ...FILE, overwrite: true }));
});

test("an empty folder is filled, even beside a link that loops", async () => {
  const { root, source, target } = await setUp();
  fs.symlinkSync("loop", path.join(root, "loop"));
  fs.mkdirSync(target);
  const { ino } = fs.statSync(target);
  await convert(source, target, FOLDER);
  expect(fs.readdirSync(target).sort()).toEqual([".metadata", "__0_0.distcp", "__1_0.distcp"]);
  expect(fs.statSync(target).ino).toBe(ino);
});

test("in a run folder, only the step that is written is replaced", async () => {
  const { source, older, target } = await setUp();
  fs.cpSync(older, path.join(target, "iter_0000005"), { recursive: true });
  await convert(source, target, { ...RUN, overwrite: true });
  expect(contentOf(path.join(target, "iter_0000005"))).toEqual(contentOf(older));
  expect(fs.readFileSync(path.join(target, "latest_checkpointed_iteration.txt"), "utf8")).toBe("release");
});

describe("what a killed run left", () => {
  function leave(root, pid) {
    const folder = path.join(root, ".target.restitch-0123456789abcdef");
    fs.mkdirSync(folder);
    const owner = { version: 1, host: os.hostname(), pid, token: "t", time: Date.now() };
    fs.writeFileSync(path.join(folder, "owner.json"), JSON.stringify(owner));
    return folder;
  }

  test("gives back a target that it had moved aside", async () => {
    const { root, source, older, target } = await setUp();
    const folder = leave(root, spawnSync("true").pid);
    fs.cpSync(older, path.join(folder, "old"), { recursive: true });
    fs.cpSync(source, path.join(folder, "ready"), { recursive: true });
    expect((await refusal(convert(source, target, FOLDER))).code).toBe("exists");
    expect(contentOf(target)).toEqual(contentOf(older));
    expect(fs.existsSync(folder)).toBe(false);
  });

  test("is told from the work of a live one", async () => {
    const { root, source, target } = await setUp();
    const folder = leave(root, process.ppid);
    await convert(source, target, FOLDER);
    expect(fs.existsSync(folder)).toBe(true);
  });
});

describe("the command", () => {
  /** Sends `signal` to a conversion that has begun to write, and is far from done. */
  async function interrupt(signal, root) {
    const source = sparseSafetensors(path.join(scratch(), "in.safetensors"), { w: 2 ** 33 });
    const child = spawn(process.execPath, [CLI, "convert", source, `${root}/target`, "--to=dcp", "--memory=8KB"]);
    let stderr = "";
    child.stderr.on("data", (text) => {
      stderr += text;
    });
    const closed = once(child, "close");
    const isWriting = () =>
      fs.readdirSync(root).some((name) => /^\./.test(name) && fs.existsSync(`${root}/${name}/new`));
    while (!isWriting() && child.exitCode === null) await setTimeout(5);
    child.kill(signal);
    return { status: (await closed)[0], stderr };
  }

  test.each([
    ["SIGINT", 130],
    ["SIGTERM", 143],
  ])("cleans up on %s, and exits with %d", async (signal, status) => {
    const root = scratch();
    expect(await interrupt(signal, root)).toEqual({ status, stderr: `restitch: stopped by ${signal}\n` });
    expect(fs.readdirSync(root)).toEqual([]);
  });

  test("leaves no target when it is killed, and the next run clears up", async () => {
    const { root, source, target } = await setUp();
    await interrupt("SIGKILL", root);
    expect(fs.readdirSync(root).sort()).toEqual([expect.stringMatching(/^\.target\.restitch-/), "older", "source"]);
    await convert(source, target, FOLDER);
    expect(fs.readdirSync(root).sort()).toEqual(["older", "source", "target"]);
  });

  test("names the target when there is no room for it, and keeps the old one", async () => {
    const { root, source, older, target } = await setUp();
    await convert(older, target, FILE);
    const before = contentOf(root);
    const command = [process.execPath, CLI, "convert", source, target, "--to=safetensors", "--overwrite"];
    const { status, stderr } = spawnSync("sh", ["-c", 'ulimit -f 8 && exec "$@"', "sh", ...command], {
      encoding: "utf8",
    });
    expect([status, stderr]).toEqual([2, expect.stringMatching(/^restitch: \S+\/target: "model.w": .*\(EFBIG\)\n$/)]);
    expect(contentOf(root)).toEqual(before);
  });
});
