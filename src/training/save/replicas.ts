// Only one copy of a replicated tensor is saved, so optimizer state that a job forgot to declare as a shard would be lost.
import { crc32 } from "node:zlib";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { shiftCrc } from "../../engine/crc-combine.ts";
import type { Slot } from "../../engine/plan.ts";
import { stream } from "../../engine/read.ts";
import { Problems } from "../holdings.ts";
import { agreeOnRoot, disagreements } from "../root.ts";

/** This rank's copy of something that other ranks hold under the same `key`. */
export interface Replica extends Slot {
  readonly key: string;
}

const crcOfZeros = (length: number): number => ~shiftCrc(-1, length) >>> 0;

/** Compares each replica in one save: the first in which it is not all zeros, as it is before any update. */
export class ReplicaCheck {
  readonly #compared = new Set<string>();

  /** All ranks call it. */
  async assertAlike(group: ProcessGroup, replicas: readonly Replica[], hint: string): Promise<void> {
    if (group.size === 1) return;
    const due = replicas.filter(({ key }) => !this.#compared.has(key));
    const sums = due.map(({ name, key }) => ({ name, key, crc: 0 }));
    await group.collectively("reading the optimizer state", () =>
      stream(due, (at) => ({ update: (bytes) => Object.assign(sums[at], { crc: crc32(bytes, sums[at].crc) }) })),
    );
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
