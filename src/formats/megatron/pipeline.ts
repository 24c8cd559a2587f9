// How many layers each pipeline stage holds.

/** The ways to split layers unevenly. */
export interface Unevenness {
  /** The layers of the first and of the last pipeline rank. */
  readonly first?: number;
  readonly last?: number;
  /** Whether the embedding, or the loss, takes the place of a layer. */
  readonly countsEmbedding?: boolean;
  readonly countsLoss?: boolean;
  /** Such as `Et*3|(tt|)*2tL`, where `t` is a layer and `|` ends a stage. */
  readonly layout?: string;
}

/**
 * The count of layers in each stage, in the order they run: stage `s` is chunk `s / pp` of rank `s % pp`. It is
 * `undefined` where the layers cannot be split that way.
 */
export function stageLengths(layers: number, pp: number, vpp: number, uneven: Unevenness = {}): number[] | undefined {
  const lengths = uneven.layout ? countInStages(uneven.layout, "t") : divide(layers, pp, vpp, uneven);
  const isValid = lengths.length === pp * vpp && lengths.every((length) => Number.isInteger(length) && length >= 0);
  return isValid && lengths.reduce((sum, length) => sum + length, 0) === layers ? lengths : undefined;
}

function divide(layers: number, pp: number, vpp: number, uneven: Unevenness): number[] {
  if (pp === 1) return Array(vpp).fill(layers / vpp);
  const { first, last } = uneven;
  const [embedding, loss] = [uneven.countsEmbedding ? 1 : 0, uneven.countsLoss ? 1 : 0];
  const middleRanks = pp - [first, last].filter((count) => count !== undefined).length;
  const middle = (layers + embedding + loss - (first ?? 0) - (last ?? 0)) / middleRanks;
  return Array.from({ length: pp * vpp }, (_, stage) => {
    const own = stage % pp === 0 ? first : stage % pp === pp - 1 ? last : undefined;
    return (own ?? middle) / vpp - (stage === 0 ? embedding : 0) - (stage === pp * vpp - 1 ? loss : 0);
  });
}

/** How often a symbol stands in each stage of a layout. */
export function countInStages(layout: string, symbol: string): number[] {
  const repeat = (_: string, text: string, times: string): string => text.repeat(Number(times));
  const expanded = layout.replace(/\(([^)]*)\)\*(\d{1,4})/g, repeat).replace(/(.)\*(\d{1,4})/g, repeat);
  return expanded.split("|").map((stage) => stage.split(symbol).length - 1);
}
