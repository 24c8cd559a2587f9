// Which data-parallel rank of a layer-wise optimizer owns each entire parameter.

export interface OwnedParameter {
  /** Its elements on this model-parallel rank. */
  readonly count: number;
  /** Experts are dealt out on their own, over the ranks that hold the same ones. */
  readonly expertParallel?: boolean;
}

/** A rank's place in a group of ranks. */
export interface GroupRank {
  readonly rank: number;
  readonly ranks: number;
}

/**
 * What one rank keeps of each group. `groups` are those of all the chained optimizers, in order, each in the order
 * the model registers its parameters. Parameters are dealt smallest first, back and forth over the ranks.
 */
export function ownedParameters<P extends OwnedParameter>(
  groups: readonly (readonly P[])[],
  dense: GroupRank,
  expert: GroupRank = dense,
): P[][] {
  if (dense.ranks === 1) return groups.map((group) => [...group]);
  const owned = groups.map((): P[] => []);
  const deck = groups.flatMap((group, index) => group.map((parameter) => ({ parameter, index })));
  const dealt = { dense: 0, expert: 0 };
  for (const { parameter, index } of deck.sort((a, b) => a.parameter.count - b.parameter.count)) {
    const { rank, ranks } = parameter.expertParallel ? expert : dense;
    const turn = dealt[parameter.expertParallel ? "expert" : "dense"]++ % (2 * ranks);
    if (Math.min(turn, 2 * ranks - 1 - turn) === rank) owned[index].push(parameter);
  }
  return owned;
}
