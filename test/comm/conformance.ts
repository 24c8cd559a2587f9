import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { RestitchError } from "../../src/errors.ts";

/** Not a power of two, and enough for a tree with ranks that only pass things on. */
export const RANKS = 5;

const range = (length) => Array.from({ length }, (_, index) => index);

function pattern(length, seed) {
  const period = Uint8Array.from(range(251), (index) => index * 7 + seed);
  return new Uint8Array(Buffer.alloc(length, period));
}

const broken = (promise, code, message) => assert.rejects(promise, { name: "RestitchError", code, message });

/** What every back end must do. Each case runs on every rank, in a fresh group. */
export const CASES = {
  async "a barrier waits for the last rank"(group) {
    if (group.rank === 3) await sleep(20);
    const arrived = process.hrtime.bigint();
    await group.barrier();
    const passed = process.hrtime.bigint();
    for (const time of await group.allGather(arrived)) assert(time <= passed);
  },

  async "values go from and to every root"(group) {
    const { rank, size } = group;
    for (const root of range(size)) {
      assert.equal(await group.broadcast(`from ${rank}`, root), `from ${root}`);
      assert.deepEqual(await group.gather(rank, root), rank === root ? range(size) : undefined);
      const values = rank === root ? range(size).map((to) => [root, to]) : undefined;
      assert.deepEqual(await group.scatter(values, root), [root, rank]);
    }
  },

  async "values keep their types, and are copies"(group) {
    const make = (rank) => [undefined, new Map([[rank, 2n ** 70n]]), Float64Array.of(rank, -0), null, NaN][rank];
    const own = make(group.rank);
    const all = await group.allGather(own);
    assert.deepEqual(all, range(group.size).map(make));
    if (group.rank === 3) all[2].fill(9);
    if (group.rank === 2) own.fill(8);
    await group.barrier();
    assert.equal(all[2][0], group.rank === 3 ? 9 : 2);
  },

  async "values may be large"(group) {
    const all = await group.allGather(pattern(group.rank * 400_001, group.rank));
    for (const [rank, bytes] of all.entries()) assert.deepEqual(bytes, pattern(rank * 400_001, rank));
  },

  async "bytes are broadcast from every root, into the view alone"(group) {
    for (const [root, length] of [0, 1, 1000, 70_000, 2_000_003].entries()) {
      const whole = new Uint8Array(new SharedArrayBuffer(length + 6));
      const view = whole.subarray(3, 3 + length);
      if (group.rank === root) view.set(pattern(length, root));
      await group.broadcastBytes(view, root);
      assert.deepEqual(view, pattern(length, root));
      assert.deepEqual([...whole.subarray(0, 3), ...whole.subarray(-3)], [0, 0, 0, 0, 0, 0]);
    }
  },

  async "all ranks exchange several buffers at once, with themselves too"(group) {
    const between = (from, to) => [3, 0, 300_000 + from, 17 + to].map((n, i) => pattern(n, from * 50 + to * 5 + i));
    const send = range(group.size).flatMap((rank) => between(group.rank, rank).map((bytes) => ({ rank, bytes })));
    const expected = range(group.size).flatMap((rank) => between(rank, group.rank).map((bytes) => ({ rank, bytes })));
    const receive = expected.map(({ rank, bytes }) => ({ rank, bytes: new Uint8Array(bytes.length) }));
    await group.exchange({ send, receive });
    assert.deepEqual(receive, expected);
  },

  async "an exchange of many small buffers keeps their order"(group) {
    const send = range(600).map((i) => ({ rank: (group.rank + 1) % group.size, bytes: Uint8Array.of(i, i >> 8) }));
    const receive = send.map(() => ({ rank: (group.rank + group.size - 1) % group.size, bytes: new Uint8Array(2) }));
    await group.exchange({ send, receive });
    for (const [index, { bytes }] of receive.entries()) assert.equal(bytes[0] + 256 * bytes[1], index);
  },

  async "an exchange needs only the ranks in it"(group) {
    if (group.rank === 3) {
      for (const rank of [4, 1, 0]) {
        const bytes = new Uint8Array(9);
        await group.exchange({ receive: [{ rank, bytes }] });
        assert.deepEqual(bytes, pattern(9, rank));
      }
    } else if (group.rank !== 2) await group.exchange({ send: [{ rank: 3, bytes: pattern(9, group.rank) }] });
    await group.barrier();
  },

  async "split makes ordered groups, which split again"(group) {
    await using half = await group.split(group.rank % 2 ? "odd" : "even", -group.rank);
    const members = group.rank % 2 ? [3, 1] : [4, 2, 0];
    assert.deepEqual([half.rank, half.size], [members.indexOf(group.rank), members.length]);
    assert.deepEqual(await half.allGather(group.rank), members);
    const bytes = pattern(100, group.rank);
    await half.broadcastBytes(bytes, 1);
    assert.deepEqual(bytes, pattern(100, members[1]));
    await using part = await half.split(Math.min(half.rank, 1));
    assert.deepEqual(await part.allGather(group.rank), half.rank === 0 ? [members[0]] : members.slice(1));
  },

  async "a duplicate runs at the same time as its parent"(group) {
    await using background = await group.duplicate();
    async function work(on, seed) {
      for (const step of range(8)) {
        if ((on.rank + step + seed) % 3 === 0) await sleep(1);
        const bytes = on.rank === 0 ? pattern(100_000, seed + step) : new Uint8Array(100_000);
        await on.broadcastBytes(bytes);
        assert.deepEqual(bytes, pattern(100_000, seed + step));
        assert.deepEqual(await on.allGather(seed), Array(on.size).fill(seed));
      }
    }
    await Promise.all([work(group, 1), work(background, 101)]);
  },

  async "a step that fails on some ranks fails the same way on all, and the group lives on"(group) {
    const failing = group.collectively("write", () => {
      if (group.rank % 2) throw new RestitchError("damaged", "cut short", { file: `f${group.rank}`, tensor: "w" });
    });
    const message = 'f1: "w": write failed on ranks 1, 3; on rank 1: cut short';
    await assert.rejects(failing, { name: "RestitchError", code: "damaged", file: "f1", tensor: "w", message });
    assert.equal(await group.collectively("next", async () => group.rank), group.rank);
  },

  async "a step that fails between its own collectives reports the real cause"(group) {
    const failing = group.collectively("load", async () => {
      await group.barrier();
      if (group.rank === 2) throw new RestitchError("not-found", "gone");
      await group.gather(1);
    });
    await broken(failing, "not-found", "load failed on rank 2: gone");
  },

  async "a step that fails before its own exchange reports the real cause"(group) {
    const failing = group.collectively("load", async () => {
      if (group.rank === 3) throw new RestitchError("not-found", "gone");
      await group.exchange({ receive: [{ rank: 3, bytes: new Uint8Array(1) }] });
    });
    await broken(failing, "not-found", "load failed on rank 3: gone");
  },

  async "an abort reaches every rank, but spares a finished collective and other groups"(group) {
    await using other = await group.duplicate();
    assert.equal(await group.broadcast(7), 7);
    if (group.rank === 0) group.abort(new RestitchError("exists", "no room"));
    await broken(group.barrier(), "exists", "the job failed on rank 0: no room");
    await broken(group.allGather(1), "exists", /no room/);
    await other.barrier();
  },

  async "a rank that closes early fails the others' collective"(group) {
    if (group.rank !== 3) return broken(group.barrier(), "io", /rank 3 closed the group before barrier/);
    await group.close();
    await broken(group.barrier(), "invalid", /closed process group/);
  },

  async "a rank that closes early fails an exchange with it"(group) {
    if (group.rank !== 1) return group.close();
    await sleep(10);
    await broken(group.exchange({ send: [{ rank: 3, bytes: pattern(1, 0) }] }), "io", /rank 3 closed the group/);
  },

  async "different collectives are an error"(group) {
    const call = group.rank === 3 ? group.broadcast(undefined) : group.gather(1);
    await broken(call, "invalid", /rank 2 called gather to rank 0 while rank 3 called broadcast from rank 0/);
  },

  async "different roots are an error"(group) {
    await broken(group.broadcast(1, group.rank === 4 ? 4 : 0), "invalid", /rank 4 called broadcast from rank 4/);
  },

  async "different broadcast lengths are an error"(group) {
    await broken(group.broadcastBytes(new Uint8Array(group.rank === 1 ? 5 : 4)), "invalid", /of 4 bytes.*of 5 bytes/);
  },

  async "different exchange lengths are an error, and nothing is written"(group) {
    const bytes = new Uint8Array(group.rank === 3 ? 5 : 4).fill(group.rank);
    const exchange = { 1: { send: [{ rank: 3, bytes }] }, 3: { receive: [{ rank: 1, bytes }] } }[group.rank];
    const call = exchange ? group.exchange(exchange) : group.barrier();
    await broken(call, "invalid", /rank 1 sends 4 bytes in buffer 0, but rank 3 expects 5/);
    assert(bytes.every((byte) => byte === group.rank));
  },

  async "a mismatch ends the transfers that were under way"(group) {
    const to = (rank) => ({ rank, bytes: new Uint8Array(1_000_000) });
    const send = range(group.size).map(to);
    const receive = [...range(group.size), ...(group.rank === 4 ? [2] : [])].map(to);
    const call = group.exchange({ send, receive }).then(() => group.barrier());
    await broken(call, "invalid", /rank 2 sends 1 buffer, but rank 4 expects 2/);
  },

  async "a send that nobody receives is an error"(group) {
    const call = group.rank === 1 ? group.exchange({ send: [{ rank: 3, bytes: pattern(1, 0) }] }) : group.barrier();
    await broken(call, "invalid", /rank 1 called exchange while rank \d called barrier/);
  },

  async "a value that cannot be sent fails every rank"(group) {
    await broken(group.allGather(group.rank === 2 ? () => {} : 1), "io", /allGather failed on rank 2: .*cloned/);
  },

  async "bad arguments fail every rank"(group) {
    for (const [call, message] of [
      [(on) => on.scatter([1, 2]), /a value for each of 5 ranks, found 2/],
      [(on) => on.gather(1, 5), /no rank 5 in a group of 5/],
      [(on) => on.exchange({ send: [{ rank: -1, bytes: pattern(1, 0) }] }), /no rank -1/],
      [(on) => on.broadcastBytes(new Float32Array(2)), /must be a Uint8Array/],
      [(on) => on.split(Number.NaN), /color must be/],
    ]) {
      await using copy = await group.duplicate();
      await broken(call(copy), "invalid", message);
    }
  },

  async "two calls at once on one group are an error"(group) {
    const calls = [group.barrier(), group.allGather(1)];
    await Promise.all(calls.map((call) => broken(call, "invalid", /still running.*duplicate\(\)/)));
  },
};
