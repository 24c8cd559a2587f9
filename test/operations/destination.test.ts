// Whatever happens, the source is untouched, and the destination is either as it was or whole.
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, expect, onTestFinished, test, vi } from "vitest";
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

  test("of several writers one wins, and the others find that it exists", async () => {
    const { root, source, older, target } = await setUp();
    for (const isEmptyFolder of options.to === "dcp" ? [false, true] : [false]) {
      if (isEmptyFolder) fs.mkdirSync(target);
      const results = await Promise.allSettled([source, source, older].map((from) => convert(from, target, options)));
      expect(results.map((result) => result.reason?.code ?? "ok").sort()).toEqual(["exists", "exists", "ok"]);
      expect(fs.readdirSync(root, { recursive: true }).filter((name) => name.includes(".restitch-"))).toEqual([]);
      fs.rmSync(target, { recursive: true });
    }
  });

  test("the new output has the old one's permissions", async () => {
    const { source, older, target } = await setUp();
    await convert(older, target, options);
    const replaced = options.release ? path.join(target, "release") : target;
    const inside = () => (options.to === "dcp" ? fs.readdirSync(replaced).map((it) => path.join(replaced, it)) : []);
    const mode = options.to === "dcp" ? 0o2750 : 0o640;
    fs.chmodSync(replaced, mode);
    for (const file of inside()) fs.chmodSync(file, 0o600);
    await convert(source, target, { ...options, ranks: options.to === "dcp" ? 3 : undefined, overwrite: true });
    expect(fs.statSync(replaced).mode & 0o7777).toBe(mode);
    expect(inside().filter((file) => (fs.statSync(file).mode & 0o7777) !== 0o600)).toEqual([]);
  });

  test("a link and a write-protected output are never replaced", async () => {
    const { root, source, older, target } = await setUp();
    await convert(older, target, options);
    const replaced = options.release ? path.join(target, "release") : target;
    const overwrite = () => convert(source, target, { ...options, overwrite: true });
    const { mode } = fs.statSync(replaced);
    fs.chmodSync(replaced, 0o555);
    expect((await refusedHarmlessly(root, overwrite)).reason).toContain("write-protected");
    fs.chmodSync(replaced, mode);
    fs.renameSync(replaced, path.join(root, "elsewhere"));
    fs.symlinkSync(path.join(root, "elsewhere"), replaced);
    expect((await refusedHarmlessly(root, overwrite)).reason).toContain("symbolic link");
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

test("a step's file that another step links to is not replaced, and its other files are", async () => {
  const { root, source, older, target } = await setUp();
  const job = (from, name) => convert(from, path.join(target, name), { ...FILE, overwrite: true, sync: false });
  for (const name of ["step_1/shared", "step_1/own", "step_2/own"]) await job(older, name);
  fs.symlinkSync("../step_1/shared", `${target}/step_2/shared`);
  expect((await refusedHarmlessly(root, () => job(source, "step_1/shared"))).reason).toContain("step_2/shared links");
  await job(source, "step_1/own");
});

test.each([
  [FOLDER, "iter_0000005", "iter_0000005"],
  [RUN, "release", ""],
])("with %o, a step that another step links into is not replaced", async (options, name, given) => {
  const { root, source, older, target } = await setUp();
  const job = () => convert(source, path.join(target, given), { ...options, overwrite: true, sync: false });
  for (const step of [name, "iter_0000009"]) fs.cpSync(older, path.join(target, step), { recursive: true });
  fs.symlinkSync(`../${name}/__0_0.distcp`, `${target}/iter_0000009/shared`);
  expect((await refusedHarmlessly(root, job)).reason).toContain("iter_0000009/shared links to it");
  // A link that only names the step goes on naming it.
  fs.rmSync(`${target}/iter_0000009/shared`);
  fs.symlinkSync(name, `${target}/best`);
  await job();
  expect(contentOf(path.join(target, name))).not.toEqual(contentOf(older));
});

test("a release leaves a numbered tracker where it is, and says so", async () => {
  const { source, older, target } = await setUp();
  fs.cpSync(older, path.join(target, "iter_0000005"), { recursive: true });
  const tracker = path.join(target, "latest_checkpointed_iteration.txt");
  fs.writeFileSync(tracker, "5\n");
  expect((await convert(source, target, { ...RUN, overwrite: true })).warnings.join()).toContain("stays at 5");
  expect([fs.readFileSync(tracker, "utf8"), fs.existsSync(`${target}/release/.metadata`)]).toEqual(["5\n", true]);
});

describe("overwrite gives up one checkpoint and no more", () => {
  const HF = { to: "hf", overwrite: true, sync: false };
  async function holding(names, name = "target") {
    const { root, source } = await setUp();
    const target = path.join(root, name);
    for (const each of names) {
      fs.mkdirSync(path.dirname(path.join(target, each)), { recursive: true });
      fs.writeFileSync(path.join(target, each), each);
    }
    return { root, source, target };
  }

  test.each([
    [["step100.safetensors", "step200.safetensors"], "target", /"step100.safetensors", which is no part/],
    [["model.safetensors", "model.fp16.safetensors"], "target", /fp16/],
    [["adapter_model.safetensors", "adapter_config.json"], "target", /an adapter, of which a model/],
    [[".metadata", "__0_0.distcp", "model.safetensors"], "target", /both training state and a model/],
    [[".metadata", "extra_state/notes.txt"], "target", /notes/],
    [["tokenizer.json"], "target", /tokenizer/],
    [[".metadata", "__0_0.distcp"], "iter_0000010", /training state/],
  ])("%j in %s is refused", async (names, name, reason) => {
    const { root, source, target } = await holding(names, name);
    expect((await refusedHarmlessly(root, () => convert(source, target, HF))).reason).toMatch(reason);
  });

  test("a README may be the user's, and is kept", async () => {
    const { source, target } = await holding(["README.md", "model-00001-of-00002.safetensors", "tokenizer.json"]);
    await convert(source, target, HF);
    expect(fs.readdirSync(target).sort()).toEqual(["README.md", "model.safetensors"]);
    expect(fs.readFileSync(`${target}/README.md`, "utf8")).toBe("README.md");
  });
});

test("a file system that renames no folder is refused before the work", async () => {
  const { root, source, target } = await setUp();
  const { renameSync } = fs;
  const spy = vi.spyOn(fs, "renameSync").mockImplementation((from, to) => {
    if (fs.statSync(from).isDirectory()) throw Object.assign(new Error(), { code: "ENOSYS", syscall: "rename" });
    renameSync(from, to);
  });
  onTestFinished(() => spy.mockRestore());
  const onProgress = vi.fn();
  const error = await refusedHarmlessly(root, () => convert(source, target, { ...FOLDER, onProgress }));
  expect([error.code, error.hint, onProgress.mock.calls]).toEqual(["unsupported", expect.stringMatching(/s3:/), []]);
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

  test.each(["splits", "has lost"])("keeps the old files where the target %s them", async (how) => {
    const { root, source, older, target } = await setUp();
    const folder = leave(root, spawnSync("true").pid);
    fs.cpSync(older, path.join(folder, "old"), { recursive: true });
    fs.cpSync(source, path.join(folder, "ready"), { recursive: true });
    fs.mkdirSync(target);
    if (how === "splits") fs.renameSync(`${folder}/old/.metadata`, `${target}/.metadata`);
    else fs.writeFileSync(`${target}/.metadata`, "another job's");
    expect((await refusal(convert(source, target, FOLDER))).code).toBe("exists");
    expect(contentOf(how === "splits" ? target : `${folder}/old`)).toEqual(contentOf(older));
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
