// Checks stored CRCs where each rank reads only part of a stored range, by combining the CRCs of the parts.
import { groupBy } from "../../collections.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { CrcCheck } from "../../engine/checksums.ts";
import { type ExecuteOptions, examine } from "../../engine/execute.ts";
import { CheckLedger } from "../../engine/job-checks.ts";
import { tensorOver } from "../../tensor/tensor.ts";
import { planOnRoot } from "../root.ts";

/** What one rank read of a stored range. The `crc`s of parts that make up the range XOR to the `recorded` one. */
interface PartRead extends Pick<CrcCheck, "crc" | "covered" | "footprint" | "length"> {
  readonly range: string;
  readonly recorded: number | undefined;
  readonly rank: number;
  /** Its place in that rank's list. */
  readonly index: number;
}

/** A rank that has read this much of a range, as happens between narrow columns, may as well read the rest. */
const NEARLY_ALL = 7 / 8;

/** Runs `read`, which passes its argument on to the engine, and checks each stored range that any rank touched. */
export async function withChecksums(
  group: ProcessGroup,
  options: ExecuteOptions,
  read: (options: ExecuteOptions) => Promise<void>,
): Promise<void> {
  const sharedChecks = new CheckLedger();
  await read({ sharedChecks });
  const open = [...sharedChecks.open.values()].filter(({ complete }) => !complete);
  const parts = open.map(({ source, crc, covered, footprint, length }, index): PartRead => {
    const range = [source.bytes.name, source.position, length, source.crc].join(" ");
    return { range, recorded: source.crc, crc, covered, footprint, length, rank: group.rank, index };
  });
  const own = await planOnRoot(group, "combining checksums", parts, shareOutRest);
  const alsoCheck = own.map((index) => ({ name: open[index].tensor, tensor: tensorOver(open[index].source, [1]) }));
  await group.collectively("checking checksums", () => examine({ ...options, sharedChecks, alsoCheck }));
}

/** For each rank, the ranges whose rest it must read, because the parts did not settle them. */
function shareOutRest(byRank: PartRead[][]): number[][] {
  const byRange = groupBy(byRank.flat(), ({ range }) => range);
  const shares = byRank.map((): number[] => []);
  const loads = byRank.map(() => 0);
  for (const parts of byRange.values()) {
    for (const { rank, index, length, covered } of mustFinish(parts, loads)) {
      shares[rank].push(index);
      loads[rank] += length - covered;
    }
  }
  return shares;
}

function mustFinish(parts: readonly PartRead[], loads: readonly number[]): readonly PartRead[] {
  const [{ length, recorded }] = parts;
  const distinct = new Map(parts.map((part) => [part.footprint, part]));
  // Some rank has wrong bytes. Each checks its own, so that the error names the right file and rank.
  if (parts.some(({ footprint, crc }) => distinct.get(footprint)?.crc !== crc)) return parts;
  let [covered, crc] = [0, 0];
  for (const part of distinct.values()) [covered, crc] = [covered + part.covered, (crc ^ part.crc) >>> 0];
  if (covered === length) return crc === recorded ? [] : parts;

  // The parts overlap, or leave a gap such as padding.
  const nearlyDone = parts.filter((part) => part.covered >= NEARLY_ALL * length);
  if (nearlyDone.length > 0) return nearlyDone;
  const cost = (part: PartRead): number => loads[part.rank] - part.covered;
  return [parts.reduce((best, part) => (cost(part) < cost(best) ? part : best))];
}
