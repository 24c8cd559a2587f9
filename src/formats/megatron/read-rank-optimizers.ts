// Names the optimizer state in a set of rank folders.

import { mapConcurrently } from "../../concurrency.ts";
import { lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import type { Place } from "../../storage/place.ts";
import type { Args } from "./args.ts";
import { nameBuffers, planBuffers } from "./buffers.ts";
import { isTrained } from "./descriptions.ts";
import { DISTRIB_OPTIM_FILE, type FlatBuffer, parseDistribOptim } from "./distrib-optim.ts";
import { MODEL_FILE } from "./files.ts";
import { assignToGroups, dictsWith, groupsIn } from "./groups.ts";
import { layerWiseFileName, parseIndexedState } from "./indexed-optim.ts";
import type { FoundOptimizer } from "./logical.ts";
import { ownedParameters } from "./ownership.ts";
import { allRanks, expertDataParallelism, type Rank } from "./ranks.ts";
import { type Chunks, GlobalStates, type Shard, unfrozen } from "./shards.ts";

export interface RankSave {
  readonly rank: Rank;
  readonly place: Place;
  /** The content of its model file. */
  readonly saved: PyValue;
  readonly chunks: Shard[][];
}

export type Load = (file: Place) => Promise<PyValue>;

export async function readRankOptimizers(saves: readonly RankSave[], args: Args, load: Load): Promise<FoundOptimizer> {
  const folders = saves.map((save) => ({ ...save, chunks: unfrozen(save.chunks, args) }));
  const states = new GlobalStates();
  const saved = folders.map((folder) => lookup(folder.saved, "optimizer") ?? null);
  let hasFp8 = args.flag("fp8_param_gather");
  if (args.isLayerWise || (await folders[0].place.child(layerWiseFileName(0)).stat())) {
    saved.push(...(await readLayerWise(folders, args, load, states)));
  } else if (dictsWith("state", saved[0]).length > 0) {
    for (const [index, { chunks, place }] of folders.entries())
      inFile(place.child(MODEL_FILE), () => addIndexed(saved[index], groupMembers(saved[index], chunks, args), states));
  } else {
    const files = await mapConcurrently(folders, ({ place }) => load(place.child(DISTRIB_OPTIM_FILE)));
    for (const [index, { chunks, rank, place }] of folders.entries()) {
      inFile(place.child(DISTRIB_OPTIM_FILE), () => {
        const chain = parseDistribOptim(files[index]);
        hasFp8 ||= chain.some((buffers) => buffers && holdsFp8(buffers));
        const hasExperts = groupsIn(saved[index]).some((group) => group.get("is_expert_parallel") === true);
        const experts = hasExperts && chain.length > 1 ? chain.pop() : undefined;
        const dense = chain.includes(undefined) ? undefined : (chain as FlatBuffer[][]).flat();
        if (dense) addFlat(dense, chunks, rank, args, (shard) => !shard.expertParallel, states);
        if (experts) addFlat(experts, chunks, rank, args, (shard) => shard.expertParallel, states);
      });
    }
  }
  states.assertHas(folders.flatMap(({ chunks }) => chunks.flat()));
  return { states: states.join(), saved, hasFp8 };
}

function inFile({ path }: Place, work: () => void): void {
  errorsAbout({ file: path }, work);
}

export function holdsFp8(buffers: readonly FlatBuffer[]): boolean {
  return buffers.some(({ parameterDType }) => parameterDType === "uint8");
}

export function addFlat(
  buffers: readonly FlatBuffer[],
  chunks: Chunks,
  rank: Rank,
  args: Args,
  takes: (shard: Shard) => boolean,
  states: GlobalStates,
): void {
  const plans = planBuffers(chunks, rank, args, { takes, splitsFp8: holdsFp8(buffers) });
  for (const [shard, state, tensor] of nameBuffers(buffers, plans)) states.add(shard, state, tensor);
}

function groupMembers(optimizer: PyValue, chunks: Chunks, args: Args): Shard[][] {
  const trained = chunks.flat().filter(({ name }) => isTrained(name));
  return assignToGroups(trained, groupsIn(optimizer), args);
}

function addIndexed(optimizer: PyValue, members: Shard[][], states: GlobalStates): void {
  for (const [shard, own] of parseIndexedState(optimizer, members))
    for (const [state, tensor] of own) states.add(shard, state, tensor);
}

async function readLayerWise(
  folders: readonly RankSave[],
  args: Args,
  load: Load,
  states: GlobalStates,
): Promise<PyValue[]> {
  const { degrees } = args;
  const owners = allRanks(degrees).map((rank) => {
    const { place, chunks } = folders.find(
      ({ rank: { tp, pp, ep } }) => tp === rank.tp && pp === rank.pp && ep === rank.ep,
    ) as RankSave;
    return { rank, chunks, file: place.child(layerWiseFileName(rank.dp)) };
  });
  // Megatron names the files by the data-parallel rank alone. A Checkpointer gives each rank its own.
  if ((args.number("context_parallel_size") ?? 1) > 1 && !(await owners[owners.length - 1].file.stat()))
    throw new RestitchError("damaged", "context-parallel ranks wrote over each other's layer-wise files");
  const files = await mapConcurrently(owners, ({ file }) => load(file));
  for (const [index, { rank, chunks, file }] of owners.entries()) {
    const dense = { rank: rank.dp, ranks: degrees.dp };
    const expert = { rank: rank.expertDp, ranks: expertDataParallelism(degrees) };
    const owned = ownedParameters(groupMembers(files[index], chunks, args), dense, expert);
    inFile(file, () => addIndexed(files[index], owned, states));
  }
  return files;
}
