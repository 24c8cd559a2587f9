/** `{rank}_{id}.distcp`. The id tells apart several saves in one folder. */
export const DATA_FILE = /^(\d+)_(\d+)\.(?:distcp|safetensors)$/;
export const METADATA_FILE = /^(\d+)\.metadata$/;
/** Endings of the files that Paddle's tools save. */
export const SAVED_FILE = /\.pd(params|opt|tensor|states?|ema|iparams|model)$/;

/** In a state dict: the keys that are tensors, each with its internal name. */
export const NAME_TABLE = "StructuredToParameterName@@";
/** In a state dict: how arrays that were too large for protocols 2 and 3 were cut. */
export const SLICE_TABLE = "UnpackBigParamInfor@@";

export function startsAsPickle(head: Buffer): boolean {
  return head[0] === 0x80 && head[1] >= 2 && head[1] <= 5;
}

/** `use_binary_format=True`: two versions and a count, all zero, then a tensor's description with its length. */
export function startsAsBinaryTensor(head: Buffer): boolean {
  return /^\0{16}[^\0]\0{3}\cH/.test(head.toString("latin1"));
}
