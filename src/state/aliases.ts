// Which tensors of a checkpoint are one tensor under several names. What a config ties is in models/ties.ts.
import { getOrInsert, groupBy } from "../collections.ts";
import { firstDifference } from "../engine/compare.ts";
import type { Slot } from "../engine/plan.ts";
import { hashTensors, type ReadOptions, readInto } from "../engine/read.ts";
import { wholeBox } from "../tensor/box.ts";
import { slice } from "../tensor/primitives.ts";
import { type Identity, identityOf } from "../tensor/source.ts";
import { firstPiece, sameElements, type Tensor } from "../tensor/tensor.ts";

/** Enough to tell nearly all different weights apart before any is read whole. */
const SAMPLE_LENGTH = 64;

/** A map in which tensors over the same stored elements, as tied weights are, count as one key. It reads no values. */
export class AliasMap<T> {
  readonly #byStart = new Map<number, Map<Identity, [Tensor, T][]>>();

  get(tensor: Tensor): T | undefined {
    const first = firstPiece(tensor);
    const candidates = first && this.#byStart.get(first.start)?.get(identityOf(first.source));
    return candidates?.find(([other]) => sameElements(other, tensor))?.[1];
  }

  /** Gives `value` back. The first value of a key stays, and an empty tensor is never an alias. */
  add(tensor: Tensor, value: T): T {
    const first = firstPiece(tensor);
    if (!first) return value;
    const bySource = getOrInsert(this.#byStart, first.start, () => new Map());
    const candidates = bySource.get(identityOf(first.source));
    if (candidates) candidates.push([tensor, value]);
    else bySource.set(identityOf(first.source), [[tensor, value]]);
    return value;
  }
}

/**
 * For checkpoints that store a copy under each name: maps each suspect that is an owner's alias to that owner. Matrices
 * count as one if their values are equal. Vectors must share their storage, since separate norms are often equal.
 */
export async function findAliases(
  suspects: ReadonlyMap<string, Tensor>,
  owners: ReadonlyMap<string, Tensor>,
  reading: ReadOptions = {},
): Promise<Map<string, string>> {
  const [asked, owning] = [suspects, owners].map((tensors) =>
    Array.from(tensors, ([name, tensor]) => ({ name, tensor })).filter(({ tensor }) => tensor.count > 0),
  );
  const aliases = new Map<string, string>();
  const byElements = new AliasMap<string>();
  for (const { name, tensor } of owning) byElements.add(tensor, name);
  for (const { name, tensor } of asked) {
    const owner = byElements.get(tensor);
    if (owner !== undefined && owner !== name) aliases.set(name, owner);
  }

  const matrices = { suspects: asked.filter(({ tensor }) => tensor.shape.length > 1), owners: owning };
  const byKind = await divide([matrices], async (slots) =>
    slots.map(({ tensor }) => `${tensor.dtype} ${tensor.shape}`),
  );
  const bySample = await divide(byKind, (slots) => samplesOf(slots, reading));
  // Comparing with one owner is quicker than hashing. Only what differs from the first of several is hashed.
  const unsettled: Group[] = [];
  for (const group of bySample) {
    const [first, ...others] = group.owners;
    const different: Slot[] = [];
    for (const suspect of group.suspects.filter(({ name }) => name !== first.name)) {
      if (await firstDifference(suspect, first, reading)) different.push(suspect);
      else aliases.set(suspect.name, first.name);
    }
    unsettled.push({ suspects: different, owners: others });
  }
  for (const group of await divide(unsettled.filter(hasPair), (slots) => hashTensors(slots, reading))) {
    const [first] = group.owners;
    for (const { name } of group.suspects) if (name !== first.name) aliases.set(name, first.name);
  }
  return new Map(asked.flatMap(({ name }) => (aliases.has(name) ? [[name, aliases.get(name) as string]] : [])));
}

/** Tensors that nothing has told apart yet. Where the suspects are the owners, the first name owns the later ones. */
interface Group {
  readonly suspects: readonly Slot[];
  readonly owners: readonly Slot[];
}

function hasPair({ suspects, owners }: Group): boolean {
  return owners.length > 0 && suspects.some(({ name }) => name !== owners[0].name);
}

/** Divides groups by a key of each tensor, and keeps the parts that may still hold an alias. */
async function divide(groups: readonly Group[], keysOf: (slots: Slot[]) => Promise<string[]>): Promise<Group[]> {
  const all = groups.flatMap(({ suspects, owners }) => [...suspects, ...owners]);
  const slots = [...new Map(all.map((slot) => [slot.tensor, slot])).values()];
  const keys = slots.length > 0 ? await keysOf(slots) : [];
  const keyOf = new Map(slots.map(({ tensor }, index) => [tensor, keys[index]]));
  return groups.flatMap((group) => {
    const [suspects, owners] = [group.suspects, group.owners].map((it) =>
      groupBy(it, ({ tensor }) => keyOf.get(tensor)),
    );
    return Array.from(suspects, ([key, alike]) => ({ suspects: alike, owners: owners.get(key) ?? [] })).filter(hasPair);
  });
}

async function samplesOf(slots: readonly Slot[], reading: ReadOptions): Promise<string[]> {
  const reads = slots.map(({ name, tensor }) => {
    const size = tensor.shape.map((length, axis) => Math.min(length, axis === 1 ? SAMPLE_LENGTH : 1));
    const sample = slice(tensor, wholeBox(size));
    return { name, tensor: sample, into: Buffer.alloc(sample.byteLength) };
  });
  await readInto(reads, reading);
  return reads.map(({ into }) => into.toString("latin1"));
}
