import { identityOf } from "../tensor/source.ts";
import { SourceMap } from "../tensor/source-map.ts";
import { chunksUnder, type Piece, Tensor } from "../tensor/tensor.ts";
import { isSlot, type Plan, type Slot } from "./plan.ts";

export interface Share {
  readonly files: Plan;
  /** What other ranks take from the sources that this one must check: none of them may read enough of one alone. */
  readonly alsoCheck: Slot[];
}

/** Deals out whole files, the largest first, each to the rank with the least so far. Every rank gets the same deal. */
export function shareOf(plan: Plan, rank: number, worldSize: number): Share {
  const loads = new Array<number>(Math.min(worldSize, plan.length)).fill(0);
  const owners = new Map(
    plan
      .toSorted((a, b) => b.size - a.size)
      .map((file) => {
        const least = loads.reduce((best, load, index) => (load < loads[best] ? index : best), 0);
        loads[least] += file.size + 1;
        return [file, least];
      }),
  );
  /** By source: the first rank to read it. */
  const checkers = new SourceMap<number>();
  const alreadyListed = new SourceMap<true>();
  const alsoCheck: Slot[] = [];
  for (const file of plan) {
    const owner = owners.get(file) as number;
    const fallsToUs = ({ source }: Piece): boolean => {
      if (checkers.get(identityOf(source)) === undefined) checkers.set(identityOf(source), owner);
      return owner !== rank && checkers.get(identityOf(source)) === rank;
    };
    for (const { name, tensor } of file.covers.values()) {
      const ours = tensor.pieces.filter(fallsToUs);
      if (ours.length > 0) alsoCheck.push({ name, tensor: new Tensor(tensor.dtype, tensor.shape, ours) });
    }
    // A chunk is listed whole, and so only once. A deferred tensor that cuts none checks its own.
    const listOnce = (piece: Piece, chunkId: number): boolean => {
      if (!fallsToUs(piece) || alreadyListed.get(chunkId)) return false;
      alreadyListed.set(chunkId, true);
      return true;
    };
    for (const { name, tensor } of file.deferredChunks > 0 ? [...file.segments].filter(isSlot) : []) {
      if (!tensor.deferred?.some(({ isCut }) => isCut)) continue;
      for (const chunks of chunksUnder(tensor, listOnce)) alsoCheck.push({ name, tensor: chunks });
    }
  }
  return { files: plan.filter((file) => owners.get(file) === rank), alsoCheck };
}
