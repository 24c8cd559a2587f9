// Only one copy of a replicated tensor is saved, so optimizer state that a job forgot to declare as a shard would be lost.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { shiftCrc } from "../../engine/crc-combine.ts";
import { execute } from "../../engine/execute.ts";
import { planFiles, type Slot } from "../../engine/plan.ts";
import { Problems } from "../holdings.ts";
import { agreeOnRoot, disagreements } from "../root.ts";

/** This rank's copy of something that other ranks hold under the same `key`. */
export interface Replica extends Slot {
  readonly key: string;
}

const crcOfZeros = (length: number): number => ~shiftCrc(-1, length) >>> 0;

/** As one file that goes nowhere, so that many small tensors share a batch. */
async function checksumsOf(slots: readonly Slot[]): Promise<number[]> {
  if (slots.length === 0) return [];
  const segments = slots.map(({ name, tensor }) => ({ name, tensor, checksum: true }));
  const nothing = async (): Promise<void> => {};
  const sink = { partSize: 1, write: nothing, finish: nothing, abort: nothing };
  const crcs = new Map<Slot, number>();
  const onChecksum = (slot: Slot, crc: number): void => void crcs.set(slot, crc);
  await execute(planFiles([{ name: "replicas", segments }]), async () => sink, { threads: 1, onChecksum });
  return segments.map((slot) => crcs.get(slot) as number);
}

/** Compares each replica in one save: the first in which it is not all zeros, as it is before any update. */
export class ReplicaComparer {
  readonly #compared = new Set<string>();

  /** All ranks call it. */
  async assertAlike(group: ProcessGroup, replicas: readonly Replica[], hint: string): Promise<void> {
    if (group.size === 1) return;
    const due = replicas.filter(({ key }) => !this.#compared.has(key));
    const crcs = await group.collectively("reading the optimizer state", () => checksumsOf(due));
    const sums = due.map(({ name, key }, at) => ({ name, key, crc: crcs[at] }));
    await agreeOnRoot(group, "comparing the ranks' optimizer state", sums, (all) => {
      const names = new Map(all.flat().map(({ key, name }) => [key, name]));
      const problems = new Problems();
      for (const [key, ranks] of disagreements(all.map((own) => own.map(({ key, crc }) => [key, crc])))) {
        problems.add(
          names.get(key) ?? key,
          `it differs between ${ranks}, and only one would be saved`,
          "invalid",
          hint,
        );
      }
      problems.throwIfAny();
    });
    for (const [at, { key, tensor }] of due.entries()) {
      if (sums[at].crc !== crcOfZeros(tensor.byteLength)) this.#compared.add(key);
    }
  }
}
