// Each rank of a trainer keeps what is its own, such as its place in the data, in a torch.save file in the step.

export const EXTRA_STATE_FOLDER = "extra_state";
const EXTRA_STATE_FILE = /^extra_state\/extra_state_rank_(\d+)\.pt$/;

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
