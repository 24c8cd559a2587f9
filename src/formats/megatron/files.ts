export const METADATA_FILE = "metadata.json";
/** The SHA-256 of each other file, if Megatron was asked for it. */
export const MANIFEST_FILE = "integrity.json";
export const COMMON_FILE = "common.pt";
/** The item in which newer versions keep what `COMMON_FILE` held. */
export const COMMON_OBJECT = "common_state/shard_0_1";
export const MODEL_FILE = "model_optim_rng.pt";
export const RANK_FOLDER = /^mp_rank_\d{2,}(_\d{3,}){0,2}$/;
/** Where per-rank files keep `args` that are too few for Megatron to check. Megatron passes over it. */
export const PARTIAL_ARGS = "restitch_args_v1";
/** Megatron-Bridge's, in each step. */
export const RUN_CONFIG_FILE = "run_config.yaml";
export const TRAIN_STATE_FILE = "train_state.pt";
/** A copy of the current step's, which Bridge prefers to the tracker. */
export const LATEST_TRAIN_STATE_FILE = "latest_train_state.pt";
/** verl's name for a `torch_dist` folder, and the file that it has in place of `args`. */
export const VERL_FOLDER = "dist_ckpt";
export const VERL_CONFIG_FILE = "transformer_config.json";
