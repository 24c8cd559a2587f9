// An update that is small beside its weights does not survive their rounding to 16 bits: the merged model runs, and
// is nearly the base.

import { type ReadOptions, readInto } from "../../engine/read.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { type Box, volume } from "../../tensor/box.ts";
import { slice } from "../../tensor/primitives.ts";
import { cast } from "../../tensor/tensor.ts";
import type { Update } from "./adapter.ts";

const MAX_SHARE_LOST = 0.5;
/** Sampling ends once the share is below this. */
const CLEARLY_KEPT = 0.4;
const SAMPLE = [8, 2048];
const SAMPLES_PER_ROUND = 64;
const MAX_ROUNDS = 16;
/** Its multiples, modulo 1, are evenly spread however many are taken. */
const GOLDEN_RATIO = (Math.sqrt(5) - 1) / 2;

/** A box of an update, and how much each of its elements counts. */
type Sample = readonly [update: Update, box: Box, weight: number];

/** Refuses updates of which rounding to their weights' own dtype would lose most, by norm. */
export async function assertUpdateSurvives(
  updates: readonly Update[],
  file: string,
  reading: ReadOptions,
): Promise<void> {
  const narrow = updates.find(({ before }) => before.dtype !== "float32")?.before.dtype;
  if (!narrow) return;
  let [lost, whole] = [0, 0];
  for (const samples of rounds(updates)) {
    const reads = samples.flatMap(([{ name, before, after }, box]) =>
      [before, after, cast(after, before.dtype)].map((matrix) => {
        const tensor = cast(slice(matrix, box), "float32");
        return { name, tensor, into: new Float32Array(tensor.count) };
      }),
    );
    await readInto(reads, { ...reading, checkShare: Number.POSITIVE_INFINITY });
    for (const [index, [, , weight]] of samples.entries()) {
      const [before, exact, rounded] = reads.slice(3 * index, 3 * index + 3).map(({ into }) => into);
      lost += weight * squaredDistance(rounded, exact);
      whole += weight * squaredDistance(before, exact);
    }
    if (Math.sqrt(lost / whole) < CLEARLY_KEPT) return;
  }
  const share = Math.sqrt(lost / whole);
  if (!(share > MAX_SHARE_LOST)) return;
  const reason = `merging in ${narrow} would round away ${Math.round(100 * share)}% of the update`;
  const hint = `Keep it with ${option("dtype", "float32")}, or accept the loss with ${option("dtype", narrow)}`;
  throw new RestitchError("invalid", reason, { file, hint });
}

/** A small model whole, and of a large one boxes spread over all its updates. */
function* rounds(updates: readonly Update[]): Generator<Sample[]> {
  let total = 0;
  const ends = updates.map(({ before }) => {
    total += before.count;
    return total;
  });
  if (total <= SAMPLES_PER_ROUND * volume(SAMPLE)) {
    yield updates.map((update) => [update, { offset: [0, 0], size: update.before.shape }, 1]);
    return;
  }
  for (let round = 0; round < Math.min(MAX_ROUNDS, total / SAMPLES_PER_ROUND / volume(SAMPLE)); round++) {
    yield Array.from({ length: SAMPLES_PER_ROUND }, (_, index) => {
      const position = Math.floor(total * (((round * SAMPLES_PER_ROUND + index) * GOLDEN_RATIO) % 1));
      const found = ends.findIndex((end) => position < end);
      const { shape, count } = updates[found].before;
      const element = position - (ends[found] - count);
      const size = shape.map((length, axis) => Math.min(length, SAMPLE[axis]));
      const corner = [Math.floor(element / shape[1]), element % shape[1]];
      const offset = corner.map((at, axis) => Math.min(at - (at % size[axis]), shape[axis] - size[axis]));
      return [updates[found], { offset, size }, 1 / volume(size)];
    });
  }
}

function squaredDistance(a: Float32Array, b: Float32Array): number {
  let sum = 0;
  for (let index = 0; index < a.length; index++) sum += (a[index] - b[index]) ** 2;
  return sum;
}
