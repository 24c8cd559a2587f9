// A live Megatron job that holds a fixture's state. It is cut from the logical view, with no help from a live load.
import fs from "node:fs";
import path from "node:path";
import { readBuffer } from "../../src/engine/read.ts";
import { Args } from "../../src/formats/megatron/args.ts";
import { allRanks } from "../../src/formats/megatron/ranks.ts";
import { cutShard, shardModel } from "../../src/formats/megatron/shards.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { Checkpointer, DistributedOptimizerState, LayerWiseOptimizerState, runRanks } from "../../src/index.ts";
import { toPlain } from "../../src/state/plain.ts";
import { locate } from "../../src/storage/locate.ts";
import { tensorData } from "../../src/tensor/data.ts";
import { fixture, sha256 } from "../support/fixtures.ts";

const known = new Map();
const once = (key, make) => known.get(key) ?? known.set(key, make()).get(key);

export const readPt = async (file) => readTorchFile(await (await locate(file)).open());

/** The path of each file of this name in a run's only step, by rank folder. */
export function filesIn(run, name) {
  const files = fs.readdirSync(run, { recursive: true, encoding: "utf8" }).sort();
  return files.filter((file) => path.basename(file) === name).map((file) => path.join(run, file));
}

/**
 * Runs `main({ state, expected, checkpointer, group })` on the ranks of a fixture's job. `state` is all zeros, and
 * `expected` is a twin that holds the fixture's values. `change` may alter the list of each optimizer's parameters.
 */
export async function fixtureJob(name, { run = undefined, dp = undefined, change = (it) => it, ...more }, main) {
  const { source } = fixture(`megatron/${name}`);
  const { entries } = await once(name, async () => openSnapshot(await locate(source)));
  const stored = new Map(entries.map((entry) => [entry.name, entry.value]));
  const args = new Args(stored.get("args"));
  const degrees = { ...args.degrees, dp: dp ?? args.degrees.dp };
  const weights = entries.filter(({ role }) => role.kind === "weight").map(({ name }) => name);
  const chunksOf = shardModel(new Map(weights.map((weight) => [weight, stored.get(weight)])), args);
  const read = async (tensor, shard) =>
    (
      await once(`${name} ${tensor} ${shard.share?.rank}`, () =>
        readBuffer(tensor, cutShard(stored.get(tensor), shard)),
      )
    ).slice(0);

  return runRanks(degrees.tp * degrees.pp * degrees.dp, async (group) => {
    const rank = allRanks(degrees)[group.rank];
    const dense = await group.split(`${rank.tp} ${rank.pp}`);
    const expert = await group.split(`${rank.etp} ${rank.pp} ${rank.ep}`);
    const chunks = chunksOf(rank);
    const parameters = chunks.flatMap((shards, chunk) =>
      shards.map((shard) => ({ ...shard, name: shard.localName, chunk, tied: shard.ownBucket, shard })),
    );
    const bucketSize = rank.pp === 0 ? (more.bucketSize ?? args.bucketSize(0)) : undefined;

    const build = async (filled) => {
      const optimizer = args.isLayerWise
        ? [new LayerWiseOptimizerState(muonAndAdam(change(parameters)), { group: dense, expertGroup: expert })]
        : [false, true].map((kind) => {
            const own = change(parameters.filter(({ expertParallel }) => expertParallel === kind));
            return new DistributedOptimizerState(own, { group: kind ? expert : dense, bucketSize });
          });
      const state = { optimizer };
      for (const [index, shards] of chunks.entries()) {
        const model = {};
        for (const shard of shards) {
          const buffer = await read(shard.name, shard);
          model[shard.localName] = tensorData(
            shard.dtype,
            shard.shape,
            filled ? buffer : new ArrayBuffer(buffer.byteLength),
          );
        }
        state[chunks.length > 1 ? `model${index}` : "model"] = model;
      }
      for (const { parameter, start, length, state: arrays } of filled ? optimizer.flatMap((it) => it.owned) : []) {
        const { shard } = parameter;
        for (const [key, array] of Object.entries(arrays))
          array.set(new Float32Array(await read(`optimizer.state.${shard.name}.${key}`, shard), 4 * start, length));
      }
      return state;
    };
    const { tp, pp, ep } = degrees;
    const options = { group, sync: false, format: "megatron-torch", parallelism: { tp, pp, ep } };
    await using checkpointer = new Checkpointer(run ?? source, options);
    const plainArgs = toPlain(stored.get("args"), () => null);
    return await main({
      state: await build(false),
      expected: await build(true),
      checkpointer,
      group,
      source,
      plainArgs,
    });
  });
}

function muonAndAdam(parameters) {
  const isMatrix = ({ name, shape }) => shape.length === 2 && !/embedding|output_layer/.test(name);
  const others = parameters.filter((it) => !isMatrix(it));
  return [
    {
      states: { param: "float32", momentum_buffer: "float32" },
      paramGroups: [{ params: parameters.filter(isMatrix) }],
    },
    { paramGroups: [2, 1].map((axes) => ({ params: others.filter(({ shape }) => shape.length === axes) })) },
  ];
}

/** A state's tensors, in a form to compare. */
export function tensorsOf({ optimizer, ...rest }) {
  const models = Object.keys(rest).filter((key) => key.startsWith("model"));
  const owned = [optimizer].flat().flatMap((it) => it.owned);
  return {
    models: models.flatMap((key) => Object.entries(rest[key]).map(([name, it]) => `${name} ${sha256(it.data ?? it)}`)),
    owned: owned.map(({ parameter, start, state }) => `${parameter.name} ${start} ${Object.values(state).map(sha256)}`),
  };
}
