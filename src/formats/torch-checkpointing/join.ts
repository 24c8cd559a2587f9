// From what each rank saved under one name to the checkpoint's entries.

import { itemsOf, numberOf, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, entryAt, nameOf, type Path } from "../../state/entry.ts";
import { sameShape } from "../../tensor/box.ts";
import { piecesIn, Tensor } from "../../tensor/tensor.ts";
import { isShard, joinShards } from "../fsdp/shards.ts";
import { mixedSaves, mixedSteps } from "../mixed-steps.ts";
import { areEqualObjects } from "../rank-files.ts";
import { isCut, joinByRecord, type TensorRecord } from "./metadata.ts";

/** One name of an item, with the value of each rank that has it. */
export interface Leaf {
  readonly path: Path;
  readonly values: Map<number, PyValue>;
  readonly record?: TensorRecord;
}

const STEP = /(^|\.)(step|global_step|iteration)$/;

/** Whether the checksums that torch recorded show these to be copies of one tensor. */
export function areCopies(values: readonly PyValue[]): boolean {
  const checksums = values.map((value) => {
    const source = value instanceof Tensor ? piecesIn(value).at(0)?.source : undefined;
    return source?.kind === "stored" ? source.crc : undefined;
  });
  return checksums.every((crc) => crc !== undefined && crc === checksums[0]);
}

export function joinLeaf(leaf: Leaf): Entry[] {
  const { path, values, record } = leaf;
  const all = [...values.values()];
  const arePlain = all.every((value) => value instanceof Tensor);
  if (arePlain && record && isCut(record)) return [entryAt(path, joinByRecord(record, values as Map<number, Tensor>))];
  if (all.some(isShard) || (arePlain && couldBeReplicas(all))) return [joinTensor(leaf)];
  if (all.length === 1 || areEqualObjects(all)) return [entryAt(path, all[0])];

  const names = all.flatMap((value) => itemsOf(value) ?? [null]);
  // Each pipeline stage's optimizer names its own parameters.
  if (path.at(-1) === "params" && names.every((name) => typeof name === "string"))
    return [entryAt(path, [...new Set(names)])];
  assertOneStep(leaf);
  return Array.from(values, ([rank, value]) => entryAt([`rank_${rank}`, ...path], value, { kind: "other" }));
}

/** A random generator's state is bytes, and each rank has its own. */
function couldBeReplicas(tensors: readonly Tensor[]): boolean {
  const [{ dtype, shape }] = tensors;
  const areAlike = tensors.every((each) => each.dtype === dtype && sameShape(each.shape, shape));
  if (dtype === "uint8" && shape.length === 1) return areAlike && areCopies(tensors);
  // Unlike matrices are left for `joinShards` to refuse: they would be weights from different saves.
  return areAlike || (shape.length > 1 && dtype.includes("float"));
}

function joinTensor({ path, values }: Leaf): Entry {
  const ofRanks: (PyValue | undefined)[] = [];
  for (const [rank, value] of values) ofRanks[rank] = value;
  try {
    const joined = joinShards(ofRanks);
    if (joined) return entryAt(path, joined.tensor);
    throw mixedSaves("it is a tensor on only some ranks");
  } catch (error) {
    // Low-bit optimizer state, say, must not keep the weights from being read.
    const isOptional = error instanceof RestitchError && error.code === "unsupported" && /^optim/.test(nameOf(path));
    if (!isOptional) throw error;
    return { ...entryAt(path, null), damage: error };
  }
}

/** Ranks may be at different places in their data, and nowhere else. */
function assertOneStep({ path, values }: Leaf): void {
  if (!STEP.test(nameOf(path)) || /data|loader/i.test(nameOf(path))) return;
  const [[rank, step], ...others] = Array.from(values, ([each, value]) => [each, numberOf(value)]);
  const other = others.find(([, each]) => each !== step);
  if (other) throw mixedSteps(`rank ${rank} is at step ${step}, and rank ${other[0]} at ${other[1]}`);
}
