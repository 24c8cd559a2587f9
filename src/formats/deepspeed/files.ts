// The names of DeepSpeed's files.

/** Each holds a tag: the name of the folder that was saved last. */
export const LATEST = "latest";
export const LATEST_UNIVERSAL = "latest_universal";

export const STATES_FILE = /_(model|optim)_states\.pt$/;
/** `pp_rank` is the data-parallel rank. */
export const OPTIMIZER_FILE = /^(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt$/;
export const STAGE3_MODEL_FILE = /^zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt$/;
export const MODEL_FILE = "mp_rank_00_model_states.pt";

export const UNIVERSAL_FOLDER = "zero";
export const UNIVERSAL_OPTIMIZER_FILE = "optimizer_state.pt";
/** The stem of a master weight's file. The other files of a parameter are named after its optimizer state. */
export const UNIVERSAL_MASTER = "fp32";

export function stage3ModelFile(rank: number): string {
  return `zero_pp_rank_${rank}_${MODEL_FILE}`;
}

export function optimizerFile(prefix: string, rank: number): string {
  return `${prefix}zero_pp_rank_${rank}_mp_rank_00_optim_states.pt`;
}

/** The step in a tag of DeepSpeed's default form. */
export function stepOfTag(tag: string): number | undefined {
  const digits = /^global_step(\d+)(_universal)?$/.exec(tag)?.[1];
  return digits === undefined ? undefined : Number(digits);
}
