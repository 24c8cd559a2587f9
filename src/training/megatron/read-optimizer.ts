// What one rank reads of a step's optimizer files, for all the ranks that own some of it.

import { mapConcurrently } from "../../concurrency.ts";
import { lookup, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { Args } from "../../formats/megatron/args.ts";
import { DISTRIB_OPTIM_FILE, parseDistribOptim } from "../../formats/megatron/distrib-optim.ts";
import { groupsIn } from "../../formats/megatron/groups.ts";
import { chainOf, layerWiseFileName } from "../../formats/megatron/indexed-optim.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { groupOptions } from "../../state/optimizer.ts";
import type { Place } from "../../storage/place.ts";
import type { DistributedOptimizerState } from "./distributed-state.ts";
import { nameFlatState } from "./flat-file.ts";
import type { Grid } from "./grid.ts";
import { nameShare, optionsIn, stepsIn } from "./layer-wise-file.ts";
import type { LayerWiseOptimizerState } from "./layer-wise-state.ts";
import type { NamedState } from "./naming.ts";

export interface StoredOptimizer {
  readonly found: readonly NamedState[];
  /** For each file read, the step of each group that it has members of. */
  readonly steps: readonly (readonly (number | undefined)[])[];
  /** The options of the groups of each optimizer in the chain, given the steps in all ranks' files. */
  options(steps: readonly (number | undefined)[]): PyDict[][];
}

export interface OptimizerSource {
  readonly grid: Grid;
  readonly folder: Place;
  readonly modelFile: PyValue;
}

function reading<T>(file: Place, work: (content: PyValue) => T | Promise<T>): Promise<T> {
  return errorsAbout({ file: file.path }, async () => work(await readTorchFile(await file.open())));
}

function assertSameChain(stored: number, own: number): void {
  if (stored !== own) throw new RestitchError("invalid", `it holds ${stored} optimizers, and the state ${own}`);
}

/** The first rank of each optimizer reads it. */
export async function readDistributed(
  chain: readonly DistributedOptimizerState[],
  { grid, folder, modelFile }: OptimizerSource,
): Promise<StoredOptimizer> {
  const saved = { args: new Args(lookup(modelFile, "args")), pp: grid.rank.pp };
  const name = (content: PyValue): NamedState[] => {
    const stored = parseDistribOptim(content).filter((buffers) => buffers?.length !== 0);
    assertSameChain(stored.length, chain.length);
    return chain.flatMap((optimizer, index) =>
      optimizer.options.group.rank === 0 ? nameFlatState(stored[index] ?? [], optimizer, saved) : [],
    );
  };
  return {
    found: grid.isFirst ? await reading(folder.child(DISTRIB_OPTIM_FILE), name) : [],
    steps: [],
    options: () => chainOf(lookup(modelFile, "optimizer")).map((it) => groupsIn(it).map(groupOptions)),
  };
}

/** A folder's ranks take its files in turn, so at the same DP each reads its own. */
export async function readLayerWise(
  state: LayerWiseOptimizerState,
  { grid, folder, modelFile }: OptimizerSource,
): Promise<StoredOptimizer> {
  const { dp } = new Args(lookup(modelFile, "args")).degrees;
  const readers = grid.ranksOfFolder();
  const turn = readers.findIndex((rank) => rank.dp === grid.rank.dp);
  const writers = grid.ranksOfFolder(dp).filter((_, index) => index % readers.length === turn);
  const shares = await mapConcurrently(writers, (writer) =>
    reading(folder.child(layerWiseFileName(writer.dp)), async (file) => {
      assertSameChain(chainOf(file).length, state.optimizers.length);
      const found = nameShare(file, state, grid.groupRank(false, writer, dp), grid.groupRank(true, writer, dp));
      return { found, steps: await stepsIn(file) };
    }),
  );
  return {
    found: shares.flatMap(({ found }) => found),
    steps: shares.map(({ steps }) => steps),
    options(steps) {
      const waiting = optionsIn(lookup(modelFile, "optimizer") ?? null, steps);
      return chainOf(lookup(modelFile, "optimizer")).map((it) => waiting.splice(0, groupsIn(it).length));
    },
  };
}
