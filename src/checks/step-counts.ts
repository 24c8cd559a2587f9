// The optimizer's step counts, which DCP spreads over the ranks. Parameters can have different counts for good reasons,
// so a difference is damage only where it follows the ranks or the files, beyond chance.
import { examples, groupBy } from "../collections.ts";
import { type ReadOptions, readInto } from "../engine/read.ts";
import { openContainers } from "../engine/unpack.ts";
import { rankFilesOf } from "../formats/dcp/read.ts";
import { type Entry, isTensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import type { Place } from "../storage/place.ts";
import { itemSize } from "../tensor/dtype.ts";
import { elementReader } from "../tensor/elements.ts";
import type { ByteSource } from "../tensor/source.ts";
import { filesOf, piecesIn } from "../tensor/tensor.ts";
import { fileOf, readableCover } from "./pieces.ts";

/** The greatest chance of a coincidence that counts as proof: alone, and when the files' times tell the same story. */
const [PROOF, PROOF_WITH_TIMES] = [0.02, 0.5];

/** Paddle keeps a power of beta in place of the step. */
const COUNTERS: readonly unknown[] = ["step", "beta1_pow_acc"];

export interface Count {
  readonly name: string;
  readonly value: number;
  readonly file: ByteSource;
}

/** Names what wrote a file. */
type Writer = (file: ByteSource) => string;
const WRITERS: readonly Writer[] = [({ name }) => rankFilesOf(name), ({ name }) => name];

export async function readCounts(entries: readonly Entry[], options: ReadOptions): Promise<Count[]> {
  const steps = entries
    .filter(isTensorEntry)
    .filter(({ role, value }) => role?.kind === "optimizer" && COUNTERS.includes(role.state) && value.count === 1);
  if (steps.length === 0) return [];
  await openContainers(steps.map(({ value }) => value));
  const reads = steps.flatMap(({ name, value }) => {
    const tensor = readableCover(value);
    return tensor ? { name, tensor, into: new Uint8Array(itemSize(tensor.dtype)) } : [];
  });
  const damaged = new Set<string | undefined>();
  await readInto(reads, { ...options, onProgress: undefined, onDamage: ({ tensor }) => damaged.add(tensor) });
  return reads.flatMap(({ name, tensor, into }) => {
    const file = fileOf(piecesIn(tensor)[0]);
    return file && !damaged.has(name) ? { name, value: Number(elementReader(tensor.dtype, into)(0)), file } : [];
  });
}

/** The finest split of the counts in which no writer and no value lies on two sides. */
function groupByStepCount(counts: readonly Count[], writerOf: Writer): Count[][] {
  const parents = new Map<string | number, string | number>();
  const rootOf = (start: string | number): string | number => {
    let key = start;
    while (parents.has(key)) key = parents.get(key) as string | number;
    return key;
  };
  for (const { value, file } of counts) {
    const [a, b] = [rootOf(writerOf(file)), rootOf(value)];
    if (!Object.is(a, b)) parents.set(a, b);
  }
  return [...groupBy(counts, ({ value }) => rootOf(value)).values()];
}

/** About the chance that counts dealt to writers at random would split so cleanly. */
function chanceOf(groups: readonly Count[][], writerOf: Writer): number {
  const total = groups.reduce((sum, { length }) => sum + length, 0);
  return groups.reduce((chance, group) => {
    const writers = new Set(group.map(({ file }) => writerOf(file)));
    const values = new Set(group.map(({ value }) => value));
    return chance * (group.length / total) ** (group.length - Math.max(writers.size, values.size));
  }, 1);
}

/** Pipeline stages share no parameter, and one may have been frozen for a while. */
function shareAParameter(groups: readonly Count[][], writerOf: Writer, entries: readonly Entry[]): boolean {
  const sides = new Map(groups.flatMap((group, side) => group.map(({ file }) => [writerOf(file), side] as const)));
  const seen = new Map<string, number>();
  for (const { role, value } of entries.filter(isTensorEntry)) {
    const parameter = role?.kind === "other" ? undefined : role?.parameter;
    for (const file of filesOf(value)) {
      const side = sides.get(writerOf(file));
      if (parameter === undefined || side === undefined) continue;
      if ((seen.get(parameter) ?? side) !== side) return true;
      seen.set(parameter, side);
    }
  }
  return false;
}

/** Whether some sides were written after the index, which a save writes last, and the others were not. */
async function straddleTheIndex(groups: readonly Count[][], folder: Place, index: string): Promise<boolean> {
  const times = new Map(Array.from(await folder.list(), ([name, info]) => [folder.child(name).path, info.modified]));
  const indexTime = times.get(folder.child(index).path) ?? Number.POSITIVE_INFINITY;
  const later = groups.map((group) => new Set(group.map(({ file }) => (times.get(file.name) ?? 0) > indexTime)));
  return later.every(({ size }) => size === 1) && new Set(later.map((side) => side.has(true))).size > 1;
}

function describe(group: readonly Count[], writerOf: Writer): string {
  const distinct = (words: string[]): string => examples([...new Set(words)]);
  const files = group.map(({ file }) => writerOf(file).replace(/.*\//, "")).sort();
  return `${distinct(group.map(({ value }) => String(value)))} in ${distinct(files)}`;
}

/** What shows that the counts are from mixed steps, if anything does. */
export async function splitOfCounts(
  counts: readonly Count[],
  { entries, evidence }: Snapshot,
  folder: Place,
): Promise<{ evidence: string; odd: Count } | undefined> {
  for (const writerOf of WRITERS) {
    const groups = groupByStepCount(counts, writerOf).sort((a, b) => a.length - b.length);
    const chance = chanceOf(groups, writerOf);
    const isProved =
      (chance <= PROOF && shareAParameter(groups, writerOf, entries)) ||
      (chance < PROOF_WITH_TIMES &&
        evidence?.index !== undefined &&
        (await straddleTheIndex(groups, folder, evidence.index)));
    const sides = groups.map((group) => describe(group, writerOf));
    if (isProved) return { evidence: `the optimizer's counters read ${sides.join(", and ")}`, odd: groups[0][0] };
  }
  return undefined;
}
