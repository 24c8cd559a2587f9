// Decides which rank writes what: each box and each value once, with bytes spread evenly.
import { getOrInsert } from "../../collections.ts";
import { formatBox, formatShape, volume } from "../../tensor/box.ts";
import { findCoverFault, groupReplicas } from "../../tensor/cover.ts";
import { itemSize } from "../../tensor/dtype.ts";
import { collect, type HeldBox, type Holdings, Problems } from "../holdings.ts";

export interface RankContents {
  readonly tensors: Holdings;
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
  /** The names of all ranks' tensors, in the order of the state. */
  readonly order: readonly string[];
}

/** A duty as rank 0 holds it. Its lists have pairs: a tensor's number in the order, and a box's index. */
interface PackedDuty {
  readonly boxes: number[];
  readonly values: string[];
  readonly replicated: number[];
}

/** In place of an index, for a tensor with no elements. */
const NO_BOX = -1;

export function dutyOf(order: readonly string[], { boxes, values, replicated }: PackedDuty): Duty {
  const byName = (pairs: readonly number[]): Map<string, number[]> => {
    const indexes = new Map<string, number[]>();
    for (let at = 0; at < pairs.length; at += 2) {
      const own = getOrInsert(indexes, order[pairs[at]], () => []);
      if (pairs[at + 1] !== NO_BOX) own.push(pairs[at + 1]);
    }
    return indexes;
  };
  return { boxes: byName(boxes), values, replicated: byName(replicated), order };
}

/** What is common is the order. */
export function chooseWriters(ranks: readonly RankContents[]): { common: string[]; shares: PackedDuty[] } {
  const problems = new Problems();
  const tensors = collect(
    ranks.map((rank) => rank.tensors),
    problems,
  );
  const duties = ranks.map((): PackedDuty => ({ boxes: [], values: [], replicated: [] }));
  const loads = ranks.map(() => 0);
  const give = (tensor: number, { rank, index }: HeldBox, bytes: number): void => {
    duties[rank].boxes.push(tensor, index);
    loads[rank] += bytes;
  };

  const shared: { tensor: number; replicas: HeldBox[]; bytes: number }[] = [];
  for (const [tensor, [name, { dtype, shape, rank, boxes }]] of [...tensors].entries()) {
    if (volume(shape) === 0) duties[rank].boxes.push(tensor, NO_BOX);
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
      if (replicas.length === 1) give(tensor, replicas[0], bytes);
      else shared.push({ tensor, replicas, bytes });
    }
  }
  for (const { tensor, replicas, bytes } of shared.sort((a, b) => b.bytes - a.bytes)) {
    const idlest = replicas.reduce((best, box) => (loads[box.rank] < loads[best.rank] ? box : best));
    give(tensor, idlest, bytes);
    for (const { rank, index } of replicas) duties[rank].replicated.push(tensor, index);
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
  return { common: [...tensors.keys()], shares: duties };
}
