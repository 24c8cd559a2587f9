// One rank of a job that holds W1's rows. Rank 0 prints how long the slowest rank took for the named action.
import fs from "node:fs";
import { crc32 } from "node:zlib";
import { Checkpointer, initProcessGroup, meshBox, shard } from "../../dist/index.js";

const [action, folder, output] = process.argv.slice(2);
const from = `${folder}/checkpoint`;
const expected: Record<string, [string, number[], number]> = JSON.parse(
  fs.readFileSync(`${folder}/expected.json`, "utf8"),
).float32;

await using group = await initProcessGroup();
await using checkpointer = new Checkpointer(output, { group, sync: action === "synced save" });

const arrays: Float32Array[] = [];
const state = Object.fromEntries(
  Object.entries(expected).map(([name, [, shape]]) => {
    const box = meshBox(shape, { mesh: [group.size], placements: [{ shard: 0 }], rank: group.rank });
    // Filled, so that its pages exist, as a model's do.
    arrays.push(new Float32Array(box.size.reduce((a, b) => a * b)).fill(1));
    return [name, shard(arrays.at(-1), { shape, ...box })];
  }),
);

async function report(timed: () => unknown): Promise<void> {
  await group.barrier();
  const start = performance.now();
  await timed();
  const seconds = Math.max(...(await group.allGather((performance.now() - start) / 1000)));
  if (group.rank === 0) console.log(JSON.stringify({ seconds }));
}

/** Each rank carries on the CRCs from the rank before, whose rows come first. */
async function reportWrong(): Promise<void> {
  let crcs = arrays.map(() => 0);
  for (let rank = 0; rank < group.size; rank++) {
    crcs = await group.broadcast(rank === group.rank ? arrays.map((it, at) => crc32(it, crcs[at])) : undefined, rank);
  }
  const wrong = Object.keys(expected).filter((name, at) => expected[name][2] !== crcs[at]);
  if (group.rank === 0) console.log(JSON.stringify({ wrong }));
}

if (action === "load") {
  await report(() => checkpointer.load(state, { from }));
  await reportWrong();
} else if (action === "copy") {
  const copies = arrays.map((array) => array.slice());
  await report(() => {
    for (const [index, array] of arrays.entries()) copies[index].set(array);
  });
} else if (action === "async save") {
  await checkpointer.load(state, { from });
  await (await checkpointer.saveAsync(state, { iteration: 1 })).committed;
  await report(() => checkpointer.saveAsync(state, { iteration: 1 }));
} else {
  await checkpointer.load(state, { from });
  await report(() => checkpointer.save(state, { iteration: 1 }));
}
