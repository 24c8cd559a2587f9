// How ZeRO and FSDP1 cut a group of parameters into one flat partition for each rank.
import { RestitchError } from "../../errors.ts";
import { formatShape, type Shape, volume } from "../box.ts";
import { concat, narrow, reshape, split } from "../compose.ts";
import type { Tensor } from "../tensor.ts";

/** Gives the global parameters, of these shapes, that the ranks' partitions hold. */
export type Unflatten = (partitions: readonly Tensor[], shapes: readonly Shape[]) => Tensor[];

const sum = (lengths: readonly number[]): number => lengths.reduce((total, length) => total + length, 0);

/** Each rank's length when `count` elements are padded so that it is a multiple of `alignment`. */
export function partitionLength(count: number, ranks: number, alignment = 1): number {
  return Math.ceil(count / (ranks * alignment)) * alignment;
}

/** The parameters lie end to end, and that is padded and cut. A partition may be stored with or without its padding. */
export function cutTogether(alignment: number): Unflatten {
  return (partitions, shapes) => {
    const lengths = shapes.map(volume);
    const count = sum(lengths);
    const each = partitionLength(count, partitions.length, alignment);
    const parts = partitions.map((partition, rank) => {
      const needed = Math.max(0, Math.min(each, count - rank * each));
      assertLength(partition, rank, needed, each);
      return narrow(partition, 0, 0, needed);
    });
    return split(concat(parts, 0), 0, lengths).map((flat, index) => reshape(flat, shapes[index]));
  };
}

/** Each parameter is padded and cut on its own, and a rank's parts lie end to end. */
export const cutApart: Unflatten = (partitions, shapes) => {
  const lengths = shapes.map((shape) => partitionLength(volume(shape), partitions.length));
  const each = sum(lengths);
  const parts = partitions.map((partition, rank) => {
    assertLength(partition, rank, each, each);
    return split(partition, 0, lengths);
  });
  return shapes.map((shape, index) => {
    const own = parts.map((ofRank) => ofRank[index]);
    return reshape(narrow(concat(own, 0), 0, 0, volume(shape)), shape);
  });
};

function assertLength({ shape }: Tensor, rank: number, least: number, most: number): void {
  if (shape.length === 1 && shape[0] >= least && shape[0] <= most) return;
  const wanted = least === most ? least : `${least} to ${most}`;
  throw new RestitchError(
    "damaged",
    `rank ${rank}'s partition has shape ${formatShape(shape)}, and the recorded shapes give it ${wanted} elements`,
    { hint: "Files from different saves may be mixed" },
  );
}
