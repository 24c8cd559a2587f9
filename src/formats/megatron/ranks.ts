// Megatron's grid of ranks, in its default order: tensor, then expert or data, then pipeline.

export interface Degrees {
  readonly tp: number;
  readonly pp: number;
  /** Model chunks on each pipeline rank. */
  readonly vpp: number;
  readonly ep: number;
  /** Tensor parallelism inside the experts. */
  readonly etp: number;
  /** The ranks that share out an optimizer: data parallel times context parallel. */
  readonly dp: number;
}

export interface Rank {
  readonly tp: number;
  readonly pp: number;
  readonly ep: number;
  readonly etp: number;
  readonly dp: number;
  /** Its place among the ranks that hold the same experts. */
  readonly expertDp: number;
}

export function expertDataParallelism({ tp, dp, etp, ep }: Degrees): number {
  return (tp * dp) / (etp * ep);
}

/** Every rank, in order. */
export function allRanks({ tp, pp, ep, etp, dp }: Degrees): Rank[] {
  const perStage = Math.max(tp * dp, etp * ep);
  return Array.from({ length: pp * perStage }, (_, rank) => {
    const at = rank % perStage;
    return {
      tp: at % tp,
      pp: Math.floor(rank / perStage),
      ep: Math.floor(at / etp) % ep,
      etp: at % etp,
      dp: Math.floor(at / tp),
      expertDp: Math.floor(at / (etp * ep)),
    };
  });
}

/** The ranks that are first to hold some part of the model. They are the ones that save it. */
export function savingRanks(degrees: Degrees): Rank[] {
  return allRanks({ ...degrees, dp: 1 });
}

export function rankFolderName(rank: Pick<Rank, "tp" | "pp" | "ep">, degrees: Pick<Degrees, "pp" | "ep">): string {
  const suffixes = (["pp", "ep"] as const).filter((axis) => degrees[axis] > 1).map((axis) => rank[axis]);
  return ["mp_rank", String(rank.tp).padStart(2, "0"), ...suffixes.map((at) => String(at).padStart(3, "0"))].join("_");
}
