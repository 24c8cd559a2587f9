// Where the ranks of a job stand in Megatron's grid.

import type { PyValue } from "../../encodings/pickle/values.ts";
import { assertPositiveIntegers, RestitchError } from "../../errors.ts";
import type { GroupRank } from "../../formats/megatron/ownership.ts";
import {
  allRanks,
  type Degrees,
  expertDataParallelism,
  type Rank,
  rankFolderName,
  savingRanks,
} from "../../formats/megatron/ranks.ts";

/**
 * A Megatron job's degrees, each 1 by default. The rest of its ranks are data parallel. Ranks are numbered as in
 * Megatron: tensor-parallel ones are neighbours, and pipeline ones are furthest apart.
 */
export interface Parallelism {
  tp?: number;
  pp?: number;
  ep?: number;
  /** Tensor parallelism inside the experts. By default, `tp`. */
  etp?: number;
  /** Context parallelism. Its ranks share out an optimizer as data-parallel ones do. */
  cp?: number;
}

export class Grid {
  readonly degrees: Degrees;
  readonly rank: Rank;
  /** The folder of this rank's part of the model. */
  readonly folder: string;
  /** Whether this rank is the first to hold that part, and so the one that saves it. */
  readonly isFirst: boolean;
  readonly #cp: number;

  constructor(parallelism: Parallelism, job: { rank: number; size: number }) {
    const { tp = 1, pp = 1, ep = 1, etp = tp, cp = 1 } = parallelism;
    assertPositiveIntegers({ tp, pp, ep, etp, cp });
    const layout = `TP ${tp}, PP ${pp}, CP ${cp}, EP ${ep} and expert TP ${etp}`;
    if (job.size % (tp * pp * cp) !== 0 || job.size % (etp * ep * pp) !== 0)
      throw new RestitchError("invalid", `${job.size} ranks do not divide into ${layout}`);
    if (tp % etp !== 0 || Math.max(tp, etp * ep) % Math.min(tp, etp * ep) !== 0)
      throw new RestitchError("unsupported", `at ${layout}, ranks with different weights would share a folder`);
    this.degrees = { tp, pp, vpp: 1, ep, etp, dp: job.size / (tp * pp) };
    this.#cp = cp;
    this.rank = allRanks(this.degrees)[job.rank];
    this.folder = rankFolderName(this.rank, this.degrees);
    this.isFirst = job.rank % (job.size / pp) < savingRanks(this.degrees).length / pp;
  }

  /** The ranks that share this one's folder, in a job of the same model-parallel degrees and `dp`. */
  ranksOfFolder(dp = this.degrees.dp): Rank[] {
    return allRanks({ ...this.degrees, dp }).filter((rank) => rankFolderName(rank, this.degrees) === this.folder);
  }

  /** A rank's place among those that hold the same dense parameters, or the same experts. */
  groupRank(expertParallel = false, rank = this.rank, dp = this.degrees.dp): GroupRank {
    if (!expertParallel) return { rank: rank.dp, ranks: dp };
    return { rank: rank.expertDp, ranks: expertDataParallelism({ ...this.degrees, dp }) };
  }

  /** Names those ranks, as ` (tp 1, pp 0)`. It is empty if they are all. */
  place(expertParallel = false): string {
    const axes = expertParallel ? (["etp", "pp", "ep"] as const) : (["tp", "pp"] as const);
    const parts = axes.filter((axis) => this.degrees[axis] > 1).map((axis) => `${axis} ${this.rank[axis]}`);
    return parts.length > 0 ? ` (${parts.join(", ")})` : "";
  }

  /** The fields of `args` that describe it. */
  args(chunks: number): Record<string, PyValue> {
    const { tp, pp, ep, etp, dp } = this.degrees;
    return {
      tensor_model_parallel_size: tp,
      pipeline_model_parallel_size: pp,
      virtual_pipeline_model_parallel_size: chunks > 1 ? chunks : null,
      expert_model_parallel_size: ep,
      expert_tensor_parallel_size: etp,
      context_parallel_size: this.#cp,
      data_parallel_size: dp / this.#cp,
      world_size: tp * pp * dp,
    };
  }
}
