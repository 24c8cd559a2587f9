import fs from "node:fs";
import path from "node:path";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Checkpointer, open, runRanks, shard } from "../../src/index.ts";
import { localStorage } from "../../src/storage/local.ts";
import { scratch } from "../support/scratch.ts";
import { CUTS, counting, failure, job } from "./support.ts";

const READERS = ["all", "first", "any"];

async function saved(ranks, stateOn) {
  const run = scratch();
  await job(ranks, run, (checkpointer, group) => checkpointer.save(stateOn(group), { iteration: 3 }));
  return run;
}

/** The file system, as a storage that tells of each read and hides what `sees` denies. */
function restricted({ onRead = () => {}, sees = () => true }) {
  return {
    ...localStorage,
    stat: async (file) => (sees(file) ? localStorage.stat(file) : undefined),
    list: async (folder) =>
      new Map([...(await localStorage.list(folder))].filter(([name]) => sees(`${folder}/${name}`))),
    open(file, info) {
      const source = localStorage.open(file, info);
      const read = (into, position) => {
        onRead(file, into.length);
        return source.read(into, position);
      };
      return { name: source.name, size: source.size, read };
    },
  };
}

test("every rank loads the step that rank 0 chose, whatever tracker it sees", async () => {
  const [run, stale] = [scratch(), scratch()];
  await job(2, run, async (checkpointer, group) => {
    for (const iteration of [1, 2])
      await checkpointer.save({ model: counting([4], "rows", group, 10 * iteration) }, { iteration });
  });
  fs.cpSync(run, stale, { recursive: true });
  for (const tracker of ["1", "9"]) {
    fs.writeFileSync(path.join(stale, "latest_checkpointed_iteration.txt"), tracker);
    await job(2, run, async (checkpointer, group) => {
      const model = counting([4], "rows", group);
      await checkpointer.load({ model }, { from: [run, stale][group.rank] });
      expect(model).toEqual(counting([4], "rows", group, 20));
    });
  }
});

test("any sharding loads into any other, whichever ranks read", async () => {
  const side = fc.record({ ranks: fc.integer({ min: 1, max: 5 }), cut: fc.constantFrom(...Object.keys(CUTS)) });
  const shapes = fc.array(fc.array(fc.nat(7), { maxLength: 3 }), { minLength: 1, maxLength: 3 });
  const property = fc.asyncProperty(
    shapes,
    side,
    side,
    fc.constantFrom(...READERS),
    async (shapes, from, to, readers) => {
      const stateOf = (cut, group, first?) => ({ model: shapes.map((shape) => counting(shape, cut, group, first)) });
      const run = await saved(from.ranks, (group) => stateOf(from.cut, group, 10));
      const load = async (checkpointer, group) => {
        const state = stateOf(to.cut, group);
        expect(await checkpointer.load(state, { readers })).toMatchObject({ iteration: 3, missing: [], unused: [] });
        expect(state).toEqual(stateOf(to.cut, group, 10));
      };
      await job(to.ranks, run, load, { memory: 1024 });
    },
  );
  await fc.assert(property, { seed: 3, numRuns: 40 });
});

test.each(READERS)("values, containers and stateful objects come back as they were (%s)", async (readers) => {
  class Counter {
    constructor(public n) {}
    stateDict = () => ({ n: this.n });
    loadStateDict = async ({ n }) => Object.assign(this, { n });
  }
  const stateOf = (n) => ({
    plain: { text: `t${n}`, none: n ? null : 1, big: 2n ** 70n * BigInt(n), small: BigInt(n), huge: 1e300 * n },
    bytes: Buffer.from([n]),
    history: n ? [{ loss: 0.5 }, { loss: Number.NaN }] : [],
    byNumber: new Map([[7, { dtype: "bfloat16", shape: [1, 2], data: Uint16Array.of(n, n) }]]),
    counters: [new Counter(n)],
    extraState: {
      scheduler: new Counter(n),
      seen: new Map(n ? [[1, 2]] : [[3, 4]]),
      rng: BigUint64Array.of(BigInt(n)),
    },
  });
  const run = await saved(2, () => stateOf(5));
  await job(2, run, async (checkpointer) => {
    const state = stateOf(0);
    const { rng, scheduler } = state.extraState;
    expect((await checkpointer.load(state, { readers })).unused).toEqual([]);
    const comparable = ({ counters, extraState, ...rest }) => [rest, counters[0].n, extraState.seen];
    expect(comparable(state)).toEqual(comparable(stateOf(5)));
    expect([rng[0], scheduler.n]).toEqual([5n, 5]);
  });
});

test("a rank may hold nothing of a part, but tensors that no rank has allocated are not passed over", async () => {
  const stateOn = ({ rank }, value) => ({ optimizer: { state: rank ? {} : { w: Float32Array.of(value), n: value } } });
  const run = await saved(2, (group) => stateOn(group, 5));
  await using checkpoint = await open(run);
  expect([...checkpoint.objects.keys()]).toEqual(["optimizer.state.n"]);
  await job(2, run, async (checkpointer, group) => {
    const state = stateOn(group, 0);
    await checkpointer.load(state);
    expect(state).toEqual(stateOn(group, 5));
    await expect(checkpointer.load({ optimizer: { state: {} } })).rejects.toThrow("such as optimizer.state.w");
  });
});

describe("a strict load", () => {
  const matrix = (value) => shard(new Float32Array(4).fill(value), { shape: [2, 2] });
  const vector = () => Float32Array.of(1);
  const load = async (stored, wanted, options = {}) =>
    job(2, await saved(1, stored), (checkpointer) => checkpointer.load(wanted(), options));
  const model = (more) => () => ({ model: { "embed.weight": matrix(1), ...more } });

  test.each([
    ["a layer", model({ "layers.1.weight": matrix(1) }), model({}), "layers.1.weight"],
    ["fused experts", model({ "experts.down_proj": matrix(2) }), model({}), "experts.down_proj"],
    ["an adapter", model({ "q.lora_A.weight": vector() }), model({}), "lora_A"],
    ["a head of its own", model({ "lm_head.weight": matrix(2) }), model({}), "lm_head"],
    [
      "a Map's entry",
      () => ({ m: new Map(Object.entries({ a: 1, b: 2 })) }),
      () => ({ m: new Map([["a", 0]]) }),
      "m.b",
    ],
    ["an array's item", () => ({ log: [{ a: 1 }, { a: 2 }] }), () => ({ log: [{ a: 0 }] }), "log.1.a"],
    ["extra state", model({}), () => ({ ...model({})(), extraState: { position: 0 } }), "extraState"],
  ])("does not go without %s", async (_, stored, wanted, name) => {
    await expect(load(stored, wanted)).rejects.toMatchObject({ tensor: expect.stringContaining(name) });
    expect(await load(stored, wanted, { strict: false })).toHaveLength(2);
  });

  test("passes over a tied head, buffers and the optimizer", async () => {
    const stored = model({ "lm_head.weight": matrix(1), "attn.bias": matrix(3), "rotary.inv_freq": vector() });
    const optimizer = { state: { "embed.weight": { exp_avg: matrix(4) } } };
    const [{ unused }] = await load(() => ({ ...stored(), optimizer }), model({}));
    expect(unused).toHaveLength(4);
  });
});

describe("which bytes a rank reads", () => {
  const shape = [512, 512];
  const stateOf = (group, first?) => ({
    model: { w: counting(shape, "rows", group, first) },
    lr: first ?? 0,
    extraState: first ? group.rank : -1,
  });
  const loadWith = (ranks, run, storageOf, options, memory?) =>
    runRanks(ranks, async (group) => {
      await using checkpointer = new Checkpointer(run, { group, memory, storage: storageOf(group.rank) });
      const state = stateOf(group);
      expect(await checkpointer.canResume()).toBe(true);
      await checkpointer.load(state, options);
      const expected = stateOf(group, 1);
      expect(
        Buffer.from(state.model.w.parts[0].data.buffer).equals(Buffer.from(expected.model.w.parts[0].data.buffer)),
      ).toBe(true);
      expect([state.lr, state.extraState]).toEqual([1, group.rank < 3 ? group.rank : -1]);
    });

  test("only its own, and a few headers", async () => {
    const run = await saved(3, (group) => stateOf(group, 1));
    const read = [0, 0, 0, 0];
    await loadWith(4, run, (rank) => restricted({ onRead: (_, bytes) => (read[rank] += bytes) }));
    for (const bytes of read) expect(bytes - 2 ** 18).toBeGreaterThanOrEqual(0);
    for (const bytes of read) expect(bytes - 2 ** 18).toBeLessThan(16_000);
  });

  test("none, when rank 0 reads for all and sends it in bounded batches", async () => {
    const run = await saved(3, (group) => stateOf(group, 1));
    const held = [];
    const communicator = (group, { send, receive }) => {
      held.push([...send, ...receive].reduce((sum, { bytes }) => sum + bytes.length, 0));
      return group.exchange({ send: send.map(({ ranks: [rank], bytes }) => ({ rank, bytes })), receive });
    };
    await loadWith(
      4,
      run,
      (rank) => restricted({ sees: () => rank === 0 }),
      { readers: "first", communicator },
      2 ** 17,
    );
    expect(Math.max(...held)).toBeGreaterThan(0);
    expect(Math.max(...held)).toBeLessThanOrEqual(2 ** 17);
  });

  test("those that it sees, when each file is on one other rank's disk", async () => {
    const run = await saved(3, (group) => stateOf(group, 1));
    const ownerOf = (file) => (/(?:__|rank_)(\d)/.test(file) ? 2 - Number(/(?:__|rank_)(\d)/.exec(file)[1]) : 1);
    const sees = (rank) => (file) =>
      rank < 3 && (!fs.statSync(file, { throwIfNoEntry: false })?.isFile() || ownerOf(path.basename(file)) === rank);
    await loadWith(4, run, (rank) => restricted({ sees: sees(rank) }), { readers: "any", communicator: "broadcast" });
    const withoutOne = loadWith(2, run, (rank) => restricted({ sees: sees(rank) }), { readers: "any" });
    await expect(withoutOne).rejects.toThrow(/no rank can read \[0:171, 0:512\].*__0_0.distcp/);
  });
});

describe("stored checksums", () => {
  // Rows of 48 KiB, so that the engine skips other ranks' columns rather than read through them.
  const [WIDE, NARROW] = [
    [4, 12288],
    [12, 12],
  ];
  const flip = (run, value) => {
    for (const file of fs.readdirSync(`${run}/iter_0000003`).map((name) => `${run}/iter_0000003/${name}`)) {
      const bytes = fs.readFileSync(file);
      const at = bytes.indexOf(Buffer.from(Float32Array.of(value, value + 1).buffer));
      if (at >= 0) fs.writeFileSync(file, bytes.fill(bytes[at] ^ 1, at, at + 1));
    }
  };

  test.each(Object.keys(CUTS))("a flipped bit fails a load as %s, unless verify is false", async (cut) => {
    const run = await saved(2, (group) => ({ w: counting(NARROW, "rows", group, 1000) }));
    flip(run, 1100);
    await job(3, run, async (checkpointer, group) => {
      const load = (options) => checkpointer.load({ w: counting(NARROW, cut, group) }, options);
      for (const readers of READERS) await expect(load({ readers })).rejects.toThrow(/"w".*fail their checksum/);
      expect(await load({ verify: false })).toMatchObject({ iteration: 3 });
    });
  });

  test.each(["rows", "columns", "rows, repeated"])(
    "ranks that take %s combine theirs, and read no more",
    async (cut) => {
      const run = await saved(1, (group) => ({ w: counting(WIDE, "rows", group, 1000) }));
      const load = async (options) => {
        let read = 0;
        const storage = restricted({ onRead: (_, bytes) => (read += bytes) });
        await job(3, run, (it, group) => it.load({ w: counting(WIDE, cut, group) }, options), { storage });
        return read;
      };
      expect(await load({})).toBe(await load({ verify: false }));
      flip(run, 30000);
      await expect(load({})).rejects.toMatchObject({ code: "damaged", tensor: "w" });
    },
  );
});

describe.each(READERS)("checks, with readers: %s", (readers) => {
  const stateOf = (group, first?) => ({
    model: { a: counting([4, 3], "rows", group, first), b: counting([4, 3], "rows", group, first) },
    step: first ?? -1,
  });

  async function refused(run, change, options = {}) {
    const errors = await job(2, run, async (checkpointer, group) => {
      const state = stateOf(group);
      change(state, group);
      const error = await failure(checkpointer.load(state, { readers, ...options }));
      expect([state.model.a, state.step]).toEqual([stateOf(group).model.a, -1]);
      return error.message;
    });
    expect(errors[1]).toBe(errors[0]);
    return errors[0];
  }

  test("a wrong shape, dtype or name on one rank changes nothing on any", async () => {
    const run = await saved(2, (group) => stateOf(group, 1));
    const message = await refused(run, ({ model }, { rank }) => {
      model.b = shard(new Float64Array(12), { shape: [4, 3] });
      if (rank === 1) model.c = new Float32Array(1);
    });
    expect(message).toContain("has float32 [4, 3], and the state wants float64 [4, 3]");
    expect(message).toContain('"model.c": the checkpoint does not have it');
    const smaller = ({ model }) => Object.assign(model, { b: shard(new Float32Array(9), { shape: [3, 3] }) });
    expect(await refused(run, smaller, { strict: false })).toContain("wants float32 [3, 3]");
  });

  test("damage in one rank's bytes changes nothing on any", async () => {
    const run = await saved(2, (group) => stateOf(group, 1));
    const file = `${run}/iter_0000003/__1_0.distcp`;
    const bytes = fs.readFileSync(file);
    bytes[bytes.lastIndexOf(Buffer.from(Float32Array.of(11, 12).buffer))] ^= 1;
    fs.writeFileSync(file, bytes);
    expect(await refused(run, () => {}, { verify: true })).toMatch(/"model.b".*fail their checksum/);
    fs.writeFileSync(file, bytes.fill(0, bytes.length / 2));
    expect(await refused(run, () => {})).toContain('"model.b"');
  });

  test("a partial load lists what is missing and unused, and casts on request", async () => {
    const run = await saved(2, (group) => stateOf(group, 1));
    await job(2, run, async (checkpointer, { rank }) => {
      const b = new Float64Array(12);
      const model = rank === 0 ? { b: shard(b, { shape: [4, 3] }) } : { c: new Float32Array(1) };
      const result = await checkpointer.load({ model }, { readers, strict: false, cast: true });
      expect(result).toMatchObject({ missing: ["model.c"], unused: ["model.a", "step"] });
      expect(b[11]).toBe(rank === 0 ? 12 : 0);
    });
  });

  test("a step with one rank's extra state from an earlier save is refused", async () => {
    const run = scratch();
    await job(2, run, async (checkpointer) => {
      for (const iteration of [1, 2]) await checkpointer.save({ a: 1, extraState: { iteration } }, { iteration });
      const file = (step) => `${run}/iter_000000${step}/extra_state/extra_state_rank_1.pt`;
      fs.copyFileSync(file(1), file(2));
      expect((await failure(checkpointer.load({ extraState: {} }, { readers }))).code).toBe("damaged");
    });
  });

  test("a cast that overflows is refused, unless it is allowed", async () => {
    const run = await saved(1, () => ({ w: Float32Array.of(1, 70000) }));
    await job(2, run, async (checkpointer, { rank }) => {
      const data = new Uint16Array(1);
      const state = { w: shard(data, { dtype: "float16", shape: [2], offset: [rank], size: [1] }) };
      await expect(checkpointer.load(state, { readers, cast: true })).rejects.toThrow(/"w".*overflow/);
      await checkpointer.load(state, { readers, cast: true, allow: ["overflow"] });
      expect(data[0]).toBe([0x3c00, 0x7c00][rank]);
    });
  });

  test("extra state from 2 ranks: the result says what could not follow to 1 or 3", async () => {
    const run = await saved(2, ({ rank }) => ({ a: 1, extraState: { position: 10 + rank } }));
    const resume = async (checkpointer) => {
      const state = { extraState: { position: 0 } };
      const { extraState, warnings } = await checkpointer.load(state, { readers });
      expect(warnings).toEqual([expect.stringContaining("saved by 2 ranks")]);
      return { ...extraState, ...state.extraState };
    };
    expect(await job(1, run, resume)).toEqual([{ loaded: true, position: 10, missingRanks: [], unusedRanks: [1] }]);
    expect(await job(3, run, resume)).toEqual(
      [10, 11, 0].map((position) => ({ loaded: position > 0, position, missingRanks: [2], unusedRanks: [] })),
    );
    const more = (checkpointer) => checkpointer.load({ extraState: { epoch: 0 } }, { readers });
    await expect(job(2, run, more)).rejects.toThrow("extraState.epoch");
  });
});

describe("which step", () => {
  async function twoSteps() {
    const run = scratch();
    await job(2, run, async (checkpointer, group) => {
      for (const step of [1, 2])
        await checkpointer.save({ w: counting([4], "rows", group, 0), step, extraState: 0 }, { iteration: step });
    });
    return run;
  }
  const stepOf = async (run, options?) => {
    const state = { step: 0 };
    await job(2, run, (checkpointer) => checkpointer.load(state, options));
    return state.step;
  };

  test("a given iteration, a step's own folder, or the newest when no tracker was written yet", async () => {
    const run = await twoSteps();
    expect(await stepOf(run, { iteration: 1 })).toBe(1);
    expect(await stepOf(scratch(), { from: `${run}/iter_0000001` })).toBe(1);
    await expect(stepOf(run, { iteration: 7 })).rejects.toThrow("no iteration 7");
    fs.rmSync(`${run}/latest_checkpointed_iteration.txt`);
    expect([await new Checkpointer(run).canResume(), await stepOf(run)]).toEqual([true, 2]);
  });

  test("there is none in a new run, and looking creates nothing", async () => {
    const run = path.join(scratch(), "run");
    expect(await new Checkpointer(run).canResume()).toBe(false);
    await expect(stepOf(run)).rejects.toMatchObject({ code: "not-found" });
    expect(fs.existsSync(run)).toBe(false);
  });

  test.each([
    ["a data file cut short", (run) => fs.truncateSync(`${run}/iter_0000002/__1_0.distcp`, 100)],
    ["a rank's extra state gone", (run) => fs.rmSync(`${run}/iter_0000002/extra_state/extra_state_rank_0.pt`)],
    ["the step gone", (run) => fs.rmSync(`${run}/iter_0000002`, { recursive: true })],
  ])("with %s, the error names the newest complete step, and fallback loads it", async (_, damage) => {
    const run = await twoSteps();
    damage(run);
    await expect(stepOf(run)).rejects.toThrow("The newest complete step is iter_0000001");
    expect(await stepOf(run, { fallback: true })).toBe(1);
  });
});

test("a fine-tune loads the model alone, and starts at iteration 0", async () => {
  const stateOf = (value) => ({ model: { w: Float32Array.of(value) }, optimizer: { lr: value }, extraState: value });
  await job(1, scratch(), async (checkpointer) => {
    await checkpointer.save(stateOf(7), { iteration: 5 });
    const state = stateOf(1);
    expect(await checkpointer.load(state, { finetune: true })).toMatchObject({ iteration: 0, release: false });
    expect(state).toEqual({ ...stateOf(1), model: stateOf(7).model });
  });
});
