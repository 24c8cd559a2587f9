import { initProcessGroup } from "../../../src/comm/init.ts";

const report = (value) => console.log(JSON.stringify(value));

/** All ranks meet twice, and rank 1 does `mishap` in between. */
async function meetTwice(mishap, options) {
  await using group = await initProcessGroup(options);
  await group.barrier();
  if (group.rank === 1) await mishap();
  await group.allGather(1);
  report({ finished: group.rank });
}

/** A module whose one function reads past the end of its memory. */
const OUT_OF_BOUNDS = "0061736d010000000105016000017f030201000503010000070501016600000a0901070041002802000b";

const JOBS = {
  throws: () => meetTwice(() => Promise.reject(new Error("rank 1 has a bug"))),
  exits: () => meetTwice(() => process.exit(0)),
  killed: () => meetTwice(() => process.kill(process.pid, "SIGKILL")),
  silent: () => meetTwice(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0), { timeout: 2000 }),

  async unclosed() {
    const group = await initProcessGroup();
    const again = await initProcessGroup().catch((error) => error.code);
    const { exports } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(OUT_OF_BOUNDS, "hex")));
    const trap = await (async () => exports.f())().catch((error) => error.name);
    const all = await group.gather({ again, trap });
    if (all) report({ all });
  },

  async huge() {
    await using group = await initProcessGroup();
    const bytes = new Uint8Array(2 ** 31 + 5);
    const places = [0, 2 ** 30 - 1, 2 ** 30, 2 ** 31, bytes.length - 1];
    if (group.rank === 0) for (const [index, place] of places.entries()) bytes[place] = index + 1;
    await group.broadcastBytes(bytes);
    if (group.rank === 1) report({ marks: places.map((place) => bytes[place]) });
  },
};

await JOBS[process.argv[2]]();
