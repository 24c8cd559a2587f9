/** Matches the part, the number of ranks and the rank. */
export const RANK_FILE = /^(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt$/;
