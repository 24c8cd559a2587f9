// Each rank of a trainer keeps what is its own, such as its place in the data, in a torch.save file in the step.
import { locateEntry, readDirectory } from "../encodings/zip/read.ts";
import { RestitchError } from "../errors.ts";
import { readRange, wholeRange } from "../storage/bytes.ts";
import type { ByteSource } from "../tensor/source.ts";

export const EXTRA_STATE_FOLDER = "extra_state";
const EXTRA_STATE_FILE = /^extra_state\/extra_state_rank_(\d+)\.pt$/;

/** A record in each file that a Checkpointer saves, "v1 8" for 8 ranks, by which the loss of the last ones shows. */
const RANK_COUNT = "restitch.ranks";

export function rankCountRecord(ranks: number): Record<string, Buffer> {
  return { [RANK_COUNT]: Buffer.from(`v1 ${ranks}`) };
}

/** How many ranks saved extra state, if one's file says so. A damaged file says nothing. */
export async function readRankCount(file: ByteSource): Promise<number | undefined> {
  try {
    const entry = (await readDirectory(wholeRange(file))).find(({ name }) => name.endsWith(`/${RANK_COUNT}`));
    if (!entry) return undefined;
    const { bytes, position, length } = await locateEntry(wholeRange(file), entry);
    const digits = /^v1 (\d+)$/.exec(String(await readRange(bytes, position, Math.min(length, 32))))?.[1];
    return digits === undefined ? undefined : Number(digits);
  } catch (error) {
    if (!(error instanceof RestitchError) || error.code === "io") throw error;
    return undefined;
  }
}

export function extraStateFile(rank: number): string {
  return `${EXTRA_STATE_FOLDER}/extra_state_rank_${rank}.pt`;
}

/** The ranks that have a file among `names`, in order. */
export function extraStateRanks(names: Iterable<string>): number[] {
  return [...names]
    .flatMap((name) => EXTRA_STATE_FILE.exec(name)?.[1] ?? [])
    .map(Number)
    .sort((a, b) => a - b);
}
