/** The lengths of `parts` shards of an axis, as FSDP and `torch.chunk` cut it: the last ones short or empty. */
export function shardLengths(length: number, parts: number): number[] {
  const each = Math.ceil(length / parts);
  return Array.from({ length: parts }, (_, part) => Math.max(0, Math.min(each, length - part * each)));
}
