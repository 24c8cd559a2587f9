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

/** A layout with its repeats written out. */
function expand(layout: string): string {
  const repeat = (_: string, text: string, times: string): string => text.repeat(Number(times));
  return layout
    .replaceAll(",", "")
    .replace(/\(([^)]*)\)\*(\d{1,4})/g, repeat)
    .replace(/(.)\*(\d{1,4})/g, repeat);
}

/** How often a symbol stands in each stage of a layout. */
export function countInStages(layout: string, symbol: string): number[] {
  return expand(layout)
    .split("|")
    .map((stage) => stage.split(symbol).length - 1);
}

/** Why Megatron would refuse this layout for a model with these decoder and multi-token prediction layers. */
export function objectionToLayout(layout: string, layers: number, mtpLayers: number, pp: number): string | undefined {
  const symbols = expand(layout);
  if (!/^\|*E[t|]*m*\|*L$/.test(symbols) || symbols.startsWith("|"))
    return "it must be E, then a t for each layer, any m in one stage, and L, with | between stages";
  const [decoder, mtp] = ["t", "m"].map((symbol) => symbols.split(symbol).length - 1);
  if (decoder !== layers) return `it has ${decoder} layers, and the model has ${layers}`;
  if (mtp !== mtpLayers) return `it has ${mtp} layers for multi-token prediction (m), and the model has ${mtpLayers}`;
  const stages = countInStages(layout, "m");
  if (mtp > 0 && stages.findIndex(Boolean) < stages.length - pp) return "m must be in the last stage of its rank";
  return undefined;
}

/** As even as can be. The last stage, which also has the loss, is the first to have a layer fewer, and then the first. */
export function suggestLayout(layers: number, mtpLayers: number, stages: number): string {
  const [least, longer] = [Math.floor(layers / stages), layers % stages];
  const from = longer === stages - 1 ? 0 : 1;
  const lengths = Array.from({ length: stages }, (_, stage) => least + Number(stage >= from && stage < from + longer));
  return `E${lengths.map((length) => (length > 3 ? `t*${length}` : "t".repeat(length))).join("|")}${"m".repeat(mtpLayers)}L`;
}

const SYMBOLS: Record<string, string> = { embedding: "E", decoder: "t", mtp: "m", loss: "L" };

/** In code, a layout may also be a list of stages, each a list of such names. */
export function layoutText(stages: readonly unknown[]): string {
  const symbolOf = (name: unknown): string => SYMBOLS[String(name)] ?? "?";
  return stages.map((stage) => [stage].flat().map(symbolOf).join("")).join("|");
}
