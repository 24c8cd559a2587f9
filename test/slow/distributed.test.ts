import fs from "node:fs";
import path from "node:path";
import { describe, expect, it } from "vitest";
import { Checkpointer, convert } from "../../src/index.ts";
import { along, contentOf, counting, flipBit, refusal, saveDcp } from "../support/checkpoints.ts";
import { start } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const { source } = fixture("run-dir/two-iterations");
const TO_DCP = { to: "dcp", ranks: 4, sync: false };

async function reference(options = TO_DCP, from = source) {
  const output = path.join(scratch(), "out");
  await convert(from, output, options);
  return contentOf(output);
}

const asRank = (rank, worldSize, options = TO_DCP) => ({ ...options, distributed: { rank, worldSize } });

/** Saves as image layers and reproducible archives do, with a time that is always the same. */
async function savePinned(folder, first) {
  await saveDcp(folder, { weight: counting([256, 64], first) }, along(0, 4));
  for (const name of fs.readdirSync(folder)) fs.utimesSync(path.join(folder, name), 1e9, 1e9);
}

describe("a distributed conversion", () => {
  it.each([TO_DCP, { ...TO_DCP, release: true }])(
    "gives the same files, once the last rank is done: %o",
    async (options) => {
      const output = path.join(scratch(), "out");
      const isVisible = () => fs.existsSync(output) && fs.readdirSync(output).some((name) => !name.startsWith("."));
      for (const [rank, pendingRanks] of [
        [1, [0, 2]],
        [1, [0, 2]],
        [2, [0]],
        [0, []],
      ]) {
        expect(isVisible()).toBe(false);
        expect(await convert(source, output, asRank(rank, 3, options))).toMatchObject({ pendingRanks });
      }
      expect(contentOf(output)).toEqual(await reference(options));
      expect(fs.readdirSync(path.dirname(output))).toEqual(["out"]);
    },
  );

  it("commits once when ranks end together, also with more ranks than files", async () => {
    const output = path.join(scratch(), "out");
    await Promise.all(Array.from({ length: 9 }, (_, rank) => convert(source, output, asRank(rank, 9))));
    expect(contentOf(output)).toEqual(await reference());
    expect(fs.readdirSync(path.dirname(output))).toEqual(["out"]);
  });

  it.each([TO_DCP, { ...TO_DCP, release: true }])("refuses a rank whose plan is another: %o", async (options) => {
    const output = path.join(scratch(), "out");
    await convert(source, output, asRank(0, 2, options));
    const error = await refusal(convert(source, output, asRank(1, 2, { ...options, ranks: 5 })));
    expect([error.code, error.message]).toEqual(["exists", expect.stringMatching(/another plan.*restart/)]);
    await convert(source, output, asRank(1, 2, options));
    expect(contentOf(output)).toEqual(await reference(options));
  });

  it("outlasts a trainer's save to the same run folder", async () => {
    const [output, options] = [path.join(scratch(), "run"), { ...TO_DCP, release: true, overwrite: true }];
    await convert(source, output, asRank(0, 2, options));
    await using checkpointer = new Checkpointer(output, { sync: false });
    await checkpointer.save({ model: { w: Float32Array.of(1) } }, { iteration: 1 });
    expect(await convert(source, output, asRank(1, 2, options))).toMatchObject({ pendingRanks: [] });
    expect(fs.existsSync(path.join(output, "release/.metadata"))).toBe(true);
  });

  it("does not mix a source with one that replaced it at the same size and time", async () => {
    const [from, output] = [path.join(scratch(), "in"), path.join(scratch(), "out")];
    await savePinned(from, 0);
    await convert(from, output, asRank(0, 2));
    await savePinned(from, 1);
    expect((await refusal(convert(from, output, asRank(1, 2)))).reason).toMatch(/changed since rank 0/);
    await convert(from, output, asRank(0, 2));
    expect(contentOf(output)).toEqual(await reference(TO_DCP, from));
  });

  it("lets a failed rank run again alone", async () => {
    const output = path.join(scratch(), "out");
    await convert(source, output, asRank(0, 2));
    const controller = new AbortController();
    await expect(
      convert(source, output, { ...asRank(1, 2), signal: controller.signal, onProgress: () => controller.abort() }),
    ).rejects.toMatchObject({ name: "AbortError" });
    expect(fs.existsSync(output)).toBe(false);
    await convert(source, output, asRank(1, 2));
    expect(contentOf(output)).toEqual(await reference());
  });

  it("catches a flipped bit in an item of which each rank takes only a little", async () => {
    const [damaged, output] = [path.join(scratch(), "in"), path.join(scratch(), "out")];
    await saveDcp(damaged, { weight: counting([512, 1024]) });
    flipBit(path.join(damaged, "__0_0.distcp"), 15_000);
    const results = await Promise.allSettled([0, 1, 2, 3].map((rank) => convert(damaged, output, asRank(rank, 4))));
    expect(results.flatMap((result) => result.reason?.message ?? [])).toEqual([
      expect.stringMatching(/"weight".*checksum/),
    ]);
    expect(fs.existsSync(output)).toBe(false);
  });

  it("takes its rank from a Kubernetes Indexed Job, given the world size", async () => {
    const output = path.join(scratch(), "out");
    const run = (index, ...flags) =>
      start(["convert", source, output, "--to", "dcp", "--ranks", 4, "--distributed", ...flags], {
        JOB_COMPLETION_INDEX: index,
      }).ended;
    expect(await run(0)).toMatchObject({ status: 2, stderr: expect.stringContaining("--world-size") });
    expect((await run(0, "--world-size", 2)).stdout).toMatch(/appears once rank 1 has/);
    await run(1, "--world-size", 2);
    expect(contentOf(output)).toEqual(await reference());
  });

  it("is refused with no launcher", async () => {
    const error = await refusal(convert(source, path.join(scratch(), "out"), { ...TO_DCP, distributed: true }));
    expect(error.message).toMatch(/no launcher/);
  });
});

describe("resuming", () => {
  /** Stops a conversion of four equal files in the third. */
  async function interrupted(from, output) {
    const controller = new AbortController();
    const onProgress = ({ bytesDone, bytesTotal }) => bytesDone > 0.6 * bytesTotal && controller.abort();
    const options = { ...TO_DCP, resume: true, threads: 1, memory: 8192, signal: controller.signal, onProgress };
    await expect(convert(from, output, options)).rejects.toMatchObject({ name: "AbortError" });
    expect(fs.existsSync(output)).toBe(false);
  }

  async function setUp() {
    const [from, output] = [path.join(scratch(), "in"), path.join(scratch(), "out")];
    await savePinned(from, 0);
    await interrupted(from, output);
    return { from, output };
  }

  it("writes only the files that were not finished", async () => {
    const { from, output } = await setUp();
    let written = 0;
    const onProgress = ({ bytesDone }) => {
      written = bytesDone;
    };
    const { resumedFiles, bytes } = await convert(from, output, { ...TO_DCP, resume: true, onProgress });
    expect(resumedFiles).toBe(2);
    expect(written).toBeLessThan(0.55 * bytes);
    expect(contentOf(output)).toEqual(await reference(TO_DCP, from));
  });

  it("keeps the work that a mistyped option would discard", async () => {
    const { from, output } = await setUp();
    expect((await refusal(convert(from, output, { ...TO_DCP, resume: true, ranks: 5 }))).hint).toContain("restart");
    expect(await convert(from, output, { ...TO_DCP, resume: true })).toMatchObject({ resumedFiles: 2 });
  });

  it("lets one of two jobs that resume at once go on", async () => {
    const { from, output } = await setUp();
    const results = await Promise.allSettled([0, 1].map(() => convert(from, output, { ...TO_DCP, resume: true })));
    expect(results.map((result) => result.reason?.code ?? "ok").sort()).toEqual(["exists", "ok"]);
    expect(contentOf(output)).toEqual(await reference(TO_DCP, from));
  });

  it.each([
    ["the source has changed, though not its size or time", {}, (from) => savePinned(from, 1)],
    ["the plan differs, and it is to restart", { dtype: "bfloat16", restart: true }, () => {}],
    ["the files were not synced, and must be", { sync: true }, () => {}],
    ["it is not asked to resume", { resume: false }, () => {}],
  ])("starts again if %s", async (_, change, prepare) => {
    const { from, output } = await setUp();
    await prepare(from);
    expect(await convert(from, output, { ...TO_DCP, resume: true, ...change })).toMatchObject({ resumedFiles: 0 });
    expect(contentOf(output)).toEqual(await reference({ ...TO_DCP, ...change }, from));
    expect(fs.readdirSync(path.dirname(output))).toEqual(["out"]);
  });

  it("does not keep a file whose source has yet to pass its check", async () => {
    const [from, output] = [path.join(scratch(), "in"), path.join(scratch(), "out")];
    await saveDcp(from, { weight: counting([256, 64]) });
    flipBit(path.join(from, "__0_0.distcp"), 2000);
    await interrupted(from, output);
    expect((await refusal(convert(from, output, { ...TO_DCP, resume: true }))).message).toMatch(/checksum/);
  });
});
