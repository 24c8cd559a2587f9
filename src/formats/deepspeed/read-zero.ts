// The `*_optim_states.pt` files of ZeRO stages 1 to 3: each rank's partition of the masters and of the moments.

import { entriesOf, itemsOf, lookup, numberOf, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { type Shape, volume } from "../../tensor/box.ts";
import { narrow } from "../../tensor/compose.ts";
import { cutApart, cutTogether, partitionLength } from "../../tensor/layouts/zero.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { mixedSaves } from "../mixed-steps.ts";
import { agreedStep, rankFileNames, readAllSaved, readSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { OPTIMIZER_FILE, optimizerFile } from "./files.ts";
import type { Trained } from "./groups.ts";
import type { FlatGroup } from "./model-states.ts";

/** Stages 1 and 2 begin every partition on a 4-byte boundary of 16-bit elements. */
export const ZERO_ALIGNMENT = 2;

/** Each rank's `optimizer_state_dict`. `expected` is the number of ranks to name if no file is there to say. */
export async function readPartitions(source: ListedFolder, expected: number, warnings: string[]): Promise<PyValue[]> {
  const found = [...source.listing.keys()].filter((name) => OPTIMIZER_FILE.test(name));
  const prefixes = new Set(found.map((name) => OPTIMIZER_FILE.exec(name)?.[1] ?? ""));
  if (prefixes.size > 1)
    throw new RestitchError("damaged", "it mixes the optimizer files of a bfloat16 save with those of another");
  const [prefix = ""] = prefixes;
  const first = found.length > 0 ? await readSaved(source, found[0]) : undefined;
  const ranks = partitionCount(first) ?? expected;
  const names = rankFileNames(source, ranks, (rank) => optimizerFile(prefix, rank));
  const files = [first as PyValue, ...(await readAllSaved(source, names.slice(1)))];
  const stray = files.findIndex((file) => partitionCount(file) !== ranks);
  if (stray >= 0) {
    const file = source.folder.child(names[stray]).path;
    throw mixedSaves(`it is not one of ${ranks} partitions, as ${names[0]} is`, { file });
  }
  if (found.length > ranks) warnings.push(`${ranks} ranks saved it, so the files of higher ranks were ignored`);
  return files.map((file) => lookup(file, "optimizer_state_dict") as PyValue);
}

function partitionCount(file: PyValue | undefined): number | undefined {
  const stored = lookup(file, "optimizer_state_dict", "partition_count");
  return numberOf(itemsOf(stored)?.[0] ?? stored);
}

/** Muon updates entire matrices, so a rank keeps the momentum of all of each parameter that its partition touches. */
function partitionsOfMomentum(buffers: (PyValue | undefined)[], shapes: readonly Shape[]): (PyValue | undefined)[] {
  const bounds = [0];
  for (const shape of shapes) bounds.push(bounds[bounds.length - 1] + volume(shape));
  const count = bounds[shapes.length];
  const each = partitionLength(count, buffers.length, ZERO_ALIGNMENT);
  return buffers.map((buffer, rank) => {
    const [start, end] = [rank, rank + 1].map((at) => Math.min(at * each, count));
    const [first = 0, last = 0] = [bounds.findLast((at) => at <= start), bounds.find((at) => at >= end)];
    const isEntire = buffer instanceof Tensor && buffer.shape.length === 1 && buffer.count === last - first;
    return isEntire ? narrow(buffer, 0, start - first, end - start) : buffer;
  });
}

/** `param_shapes` gives the order. `param_slice_mappings` is not used: under `round_robin_gradients` it is wrong. */
export async function joinPartitions(
  partitions: readonly PyValue[],
  flatGroups: readonly FlatGroup[],
): Promise<Trained> {
  const isStage3 = lookup(partitions[0], "fp32_flat_groups") !== undefined;
  const [mastersKey, optimizerKey, unflatten] = isStage3
    ? ["fp32_flat_groups", "optimizer_state_dict", cutApart]
    : ["single_partition_of_fp32_groups", "base_optimizer_state", cutTogether(ZERO_ALIGNMENT)];
  const stored = itemsOf(lookup(partitions[0], mastersKey))?.length ?? 0;
  if (stored !== flatGroups.length || stored === 0) {
    const reason = `the optimizer has ${stored} flat groups, and param_shapes ${flatGroups.length}`;
    throw new RestitchError("damaged", reason);
  }
  const paramGroups = lookup(partitions[0], optimizerKey, "param_groups") ?? lookup(partitions[0], "param_groups");

  const masters = new Map<string, Tensor>();
  const states = new Map<string, Map<string, PyValue>>();
  for (const [group, shapes] of flatGroups.entries()) {
    const names = [...shapes.keys()];
    const join = (label: string, partOf: (rank: number) => PyValue | undefined): Tensor[] => {
      const parts = partitions.map((_, rank) => partOf(rank));
      const tensor = `${label} of flat group ${group}`;
      if (!parts.every((part) => part instanceof Tensor))
        throw new RestitchError("damaged", "a rank holds no tensor for it", { tensor });
      return errorsAbout({ tensor }, () => unflatten(parts, [...shapes.values()]));
    };
    const joined = join("masters", (rank) => lookup(partitions[rank], mastersKey, group));
    for (const [index, name] of names.entries()) masters.set(name, joined[index]);

    // With `elastic_checkpoint`, the optimizer's state is a bare list.
    const ofRanks = partitions.map((it) => lookup(it, optimizerKey, "state", group) ?? lookup(it, optimizerKey, group));
    const groupStep = (partition: PyValue): PyValue | undefined =>
      lookup(partition, optimizerKey, "param_groups", 0, "step") ?? lookup(partition, "base_optimizer_state_step");
    const step = await agreedStep(ofRanks.map((state, rank) => lookup(state, "step") ?? groupStep(partitions[rank])));
    for (const [key, value] of entriesOf(ofRanks[0]) ?? []) {
      const isCut = key !== "step" && value instanceof Tensor && value.shape.length > 0;
      const parts = ofRanks.map((state) => lookup(state, String(key)));
      const isMuon = !isStage3 && key === "momentum_buffer" && lookup(paramGroups, group, "use_muon") === true;
      const own = isMuon ? partitionsOfMomentum(parts, [...shapes.values()]) : parts;
      const values = isCut ? join(String(key), (rank) => own[rank]) : undefined;
      for (const [index, name] of names.entries()) {
        const state = states.get(name) ?? new Map<string, PyValue>(step === undefined ? [] : [["step", step]]);
        states.set(name, key === "step" ? state : state.set(String(key), values?.[index] ?? value));
      }
    }
  }
  return { masters, states, paramGroups, header: partitions[0], ranks: partitions.length };
}
