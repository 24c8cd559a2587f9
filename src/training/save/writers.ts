// Decides which rank writes what: each box and each value once, with bytes spread evenly.
import { getOrInsert } from "../../collections.ts";
import { formatBox, formatShape, volume } from "../../tensor/box.ts";
import { findCoverFault, groupReplicas } from "../../tensor/cover.ts";
import { itemSize } from "../../tensor/dtype.ts";
import { collect, type HeldBox, type Holding, Problems } from "../holdings.ts";

export interface RankContents {
  readonly tensors: readonly Holding[];
  /** The names of its plain values. */
  readonly values: readonly string[];
  readonly hasExtraState: boolean;
}

/** What one rank writes. */
export interface Duty {
  /** The indexes of boxes, by tensor. A tensor with no elements is written with none. */
  readonly boxes: Map<string, number[]>;
  readonly values: string[];
  /** The indexes of its boxes that other ranks hold too, by tensor, whoever writes them. */
  readonly replicated: Map<string, number[]>;
  /** For rank 0: the names of all ranks' tensors, in the order of the state. */
  order?: string[];
}

export function chooseWriters(ranks: readonly RankContents[]): Duty[] {
  const problems = new Problems();
  const tensors = collect(
    ranks.map((rank) => rank.tensors),
    problems,
  );
  const duties = ranks.map((): Duty => ({ boxes: new Map(), values: [], replicated: new Map() }));
  const loads = ranks.map(() => 0);
  const give = (name: string, { rank, index }: HeldBox, bytes: number): void => {
    getOrInsert(duties[rank].boxes, name, () => []).push(index);
    loads[rank] += bytes;
  };

  const shared: { name: string; replicas: HeldBox[]; bytes: number }[] = [];
  for (const [name, { dtype, shape, rank, boxes }] of tensors) {
    if (volume(shape) === 0) duties[rank].boxes.set(name, []);
    const groups = groupReplicas(shape, boxes);
    const fault = findCoverFault(
      shape,
      groups.map(([first]) => first),
    );
    if (fault) {
      const region = `${formatBox(fault.region)} of shape ${formatShape(shape)}`;
      problems.add(name, fault.kind === "gap" ? `no rank holds ${region}` : `different shards overlap in ${region}`);
    }
    for (const replicas of groups) {
      const bytes = volume(replicas[0].size) * itemSize(dtype);
      if (replicas.length === 1) give(name, replicas[0], bytes);
      else shared.push({ name, replicas, bytes });
    }
  }
  for (const { name, replicas, bytes } of shared.sort((a, b) => b.bytes - a.bytes)) {
    const idlest = replicas.reduce((best, box) => (loads[box.rank] < loads[best.rank] ? box : best));
    give(name, idlest, bytes);
    for (const { rank, index } of replicas) getOrInsert(duties[rank].replicated, name, () => []).push(index);
  }

  const seen = new Set<string>();
  for (const [rank, { values }] of ranks.entries()) {
    for (const name of values) {
      if (seen.has(name)) continue;
      seen.add(name);
      duties[rank].values.push(name);
      if (tensors.has(name))
        problems.add(name, `it is a tensor on rank ${tensors.get(name)?.rank}, but not on ${rank}`);
    }
  }
  const odd = ranks.findIndex(({ hasExtraState }) => hasExtraState !== ranks[0].hasExtraState);
  if (odd >= 0)
    problems.add("extraState", `of ranks 0 and ${odd} only one has it`, "invalid", "Give it on all or none");
  if (tensors.size + seen.size === 0) problems.add("model", "the state holds no tensor and no value to save");
  problems.throwIfAny();
  duties[0].order = [...tensors.keys()];
  return duties;
}
