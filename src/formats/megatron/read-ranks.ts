// Megatron's `torch` format: a folder of files for each model-parallel rank.

import { abridged } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { entriesOf, lookup, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { EMBEDDING } from "../../models/blocks/decoder.ts";
import { option } from "../../option-names.ts";
import { type Entry, entryAt, stepName } from "../../state/entry.ts";
import { repr } from "../../state/repr.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import type { Place } from "../../storage/place.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { mixedSaves, mixedSteps } from "../mixed-steps.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";
import { Args } from "./args.ts";
import { MODEL_FILE, PARTIAL_ARGS, RANK_FOLDER } from "./files.ts";
import { holdsExtraState, logicalView, rngName } from "./logical.ts";
import { Modules } from "./modules.ts";
import { isExtraState, isVocabulary, layerOf, renumber, ungroupExpert } from "./names.ts";
import { type Degrees, rankFolderName, savingRanks } from "./ranks.ts";
import { type Load, type RankSave, readRankOptimizers } from "./read-rank-optimizers.ts";
import { GlobalTensors, placeShard, type Shard } from "./shards.ts";

const MODEL_KEY = /^model\d*$/;

export async function readRankFolders(folder: Place, listing: Listing, options: ReadOptions): Promise<Snapshot> {
  const names = [...listing.keys()].filter((name) => RANK_FOLDER.test(name));
  const load = async (file: Place): Promise<PyValue> => readTorchFile(await file.open(), { check: options.check });
  const sideFiles = await openSideFiles(folder, listing, (name) => !name.startsWith("."));
  const base = { format: "megatron-torch", origin: folder.path, sideFiles };
  if (options.raw) return { ...base, entries: await storedEntries(folder, names, load) };

  const files = await mapConcurrently(names, (name) => load(folder.child(name).child(MODEL_FILE)));
  const args = argsOf(names, files);
  const ranks = savingRanks(args.degrees).map((rank) => ({ rank, name: rankFolderName(rank, args.degrees) }));
  assertSameFolders(names, ranks, args.degrees);
  const folders = ranks.map(({ rank, name }): RankSave => {
    const [place, saved] = [folder.child(name), files[names.indexOf(name)]];
    const [own, first] = [saved, files[0]].map((file) => repr(lookup(file, "iteration") ?? null));
    if (own !== first)
      throw mixedSteps(`it is from iteration ${own}, and ${names[0]} from ${first}`, { file: place.path });
    return { rank, place, saved, chunks: [] };
  });

  const { weights, others } = joinModel(folders, args);
  for (const { rank, saved } of folders) {
    const state = lookup(saved, "rng_state");
    if (state) others.push(entryAt(rngName(rank), state));
  }
  const common: PyDict = new Map(
    [...(entriesOf(files[0]) ?? [])].filter(
      ([key]) => key !== "rng_state" && key !== PARTIAL_ARGS && !MODEL_KEY.test(String(key)),
    ),
  );
  const hasOptimizer =
    common.get("optimizer") || (await folders[0].place.child("layer_wise_optimizer_0.pt").stat()) !== undefined;
  const isLocal = new Modules(weights, args).spec === "local";
  const found = {
    args: args.withDefaults({ transformer_impl: isLocal ? "local" : "transformer_engine" }),
    weights,
    common,
    others,
    readOptimizer: hasOptimizer ? () => readRankOptimizers(folders, args, load) : undefined,
  };
  return { ...base, ...(await logicalView(found, folder.path, options.weightsOnly)) };
}

async function storedEntries(folder: Place, names: string[], load: Load): Promise<Entry[]> {
  const perFolder = await mapConcurrently(names, async (name) => {
    const files = [...(await folder.child(name).list()).keys()].filter((file) => file.endsWith(".pt"));
    const read = async (file: string): Promise<Entry[]> =>
      flatten(await load(folder.child(name).child(file)), [name, file.slice(0, -".pt".length)]);
    return mapConcurrently(files, read, 1);
  });
  // The file's name would make all that it holds pass for optimizer state.
  return perFolder.flat(2).map((entry) => {
    const isWeight = entry.value instanceof Tensor && MODEL_KEY.test(stepName(entry.path[2] ?? ""));
    return isWeight ? { ...entry, role: { kind: "weight", parameter: entry.name } } : entry;
  });
}

/** Files that hold only weights have no `args`, and their folders' names tell the degrees. */
function argsOf(names: readonly string[], files: readonly PyValue[]): Args {
  const numbers = names.map((name) => name.split("_").slice(2).map(Number));
  const [tp, second, third] = [0, 1, 2].map((at) => numbers.reduce((most, own) => Math.max(most, own[at] ?? 0), 0) + 1);
  const chunks = [...(entriesOf(files[0])?.keys() ?? [])].filter((key) => MODEL_KEY.test(String(key))).length;
  // A lone suffix counts expert ranks if every folder has the start of the model, and not just one its end.
  const isExpertSuffix =
    numbers[0].length === 2 &&
    files.every((file) => lookup(file, "model", EMBEDDING) && hasEnd(file) === hasEnd(files[0]));
  return new Args(lookup(files[0], "args") ?? lookup(files[0], PARTIAL_ARGS)).withDefaults({
    tensor_model_parallel_size: tp,
    pipeline_model_parallel_size: isExpertSuffix ? 1 : second,
    expert_model_parallel_size: isExpertSuffix ? second : third,
    ...(chunks > 1 && { virtual_pipeline_model_parallel_size: chunks }),
  });
}

function hasEnd(file: PyValue): boolean {
  const names = [...(entriesOf(lookup(file, "model"))?.keys() ?? [])];
  return names.some((name) => String(name).startsWith("decoder.final_"));
}

function assertSameFolders(found: readonly string[], expected: readonly { name: string }[], degrees: Degrees): void {
  if (degrees.tp % degrees.etp !== 0)
    throw new RestitchError("unsupported", `experts cut over ${degrees.etp} ranks cannot be read at TP ${degrees.tp}`);
  const layout = `TP ${degrees.tp}, PP ${degrees.pp} and EP ${degrees.ep}`;
  const wanted = new Set(expected.map(({ name }) => name));
  const missing = [...wanted].filter((name) => !found.includes(name));
  if (missing.length > 0) {
    throw new RestitchError("damaged", `it was saved at ${layout}, and lacks ${abridged(missing)}`, {
      hint: "If each node saved to its own disk, give every node's folder",
    });
  }
  const stray = found.find((name) => !wanted.has(name));
  if (stray) throw mixedSaves(`it was saved at ${layout}, which has no ${stray}`);
}

/** Fills in each folder's chunks. Each stack's layers are numbered by a running count over the stages, however uneven they are. */
function joinModel(folders: readonly RankSave[], args: Args): { weights: Map<string, Tensor>; others: Entry[] } {
  const { pp, vpp } = args.degrees;
  const tied = args.get("untie_embeddings_and_output_weights") === false;
  const isCopied = tied || (args.number("mtp_num_layers") ?? 0) > 0;
  const weights = new GlobalTensors();
  const others = new Map<string, Entry>();
  const counts = new Map<string, number>();
  for (let stage = 0; stage < pp * vpp; stage++) {
    const earlier = new Map(counts);
    for (const { rank, place, saved, chunks } of folders.filter((folder) => folder.rank.pp === stage % pp)) {
      errorsAbout({ file: place.child(MODEL_FILE).path }, () => {
        const model = modelOf(saved, vpp > 1 ? `model${Math.floor(stage / pp)}` : "model");
        const tensors = tensorsOf(model);
        const modules = new Modules(tensors, args);
        const globalName = (name: string): string =>
          renumber(name, earlier.get(layerOf(name)?.stack ?? "") ?? 0, rank.ep * modules.experts);
        const shards = Array.from(tensors, ([localName, { dtype, shape, count }]): Shard => {
          const isCopy = tied && isVocabulary(localName) && !tensors.has(modules.embedding);
          const name = isCopy ? modules.embedding : globalName(localName);
          const placed = placeShard(name, rank, args.degrees, () => modules.cutOf(localName), isCopied);
          return { name, localName, dtype, shape, count, ...placed };
        });
        for (const shard of shards) weights.add(shard, tensors.get(shard.localName) as Tensor);
        for (const [localName, value] of model) {
          const name = globalName(localName);
          if (isExtraState(name) && holdsExtraState(value) && !others.has(name))
            others.set(name, entryAt([name], value));
        }
        chunks.push(shards);
        for (const [stack, { layers }] of modules.stacks)
          counts.set(stack, Math.max(counts.get(stack) ?? 0, (earlier.get(stack) ?? 0) + layers));
      });
    }
  }
  const stated = args.number("num_layers");
  const held = Math.max(0, ...counts.values());
  if (stated !== undefined && stated !== held && ![...counts.values()].includes(stated)) {
    const reason = `args.num_layers is ${stated}, and the files hold ${held} layers under Megatron-Core's names`;
    throw held > 0 ? mixedSaves(reason) : new RestitchError("unsupported", reason);
  }
  return { weights: weights.join(), others: [...others.values()] };
}

function modelOf(saved: PyValue, key: string): Map<string, PyValue> {
  const model = entriesOf(lookup(saved, key));
  if (!model) throw new RestitchError("damaged", `it has no ${JSON.stringify(key)}`);
  return new Map(Array.from(model, ([name, value]) => [ungroupExpert(String(name)), value]));
}

function tensorsOf(model: ReadonlyMap<string, PyValue>): Map<string, Tensor> {
  const tensors = new Map<string, Tensor>();
  for (const [name, value] of model) {
    if (isExtraState(name) || value === null) continue;
    if (!(value instanceof Tensor)) {
      const reason = `it is not a plain tensor of a Megatron-Core model, but ${repr(value, 3)}`;
      const hint = `${option("raw")} shows the files as they are`;
      throw new RestitchError("unsupported", reason, { tensor: name, hint });
    }
    tensors.set(name, value);
  }
  return tensors;
}
