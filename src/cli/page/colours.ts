import type { ReportFile, ReportTensor } from "../report-data.ts";

/** A guess from the name, good enough for a colour. The first that matches counts. */
export const PARTS = [
  { label: "norm", hue: 110, pattern: /norm|\bln_/i },
  { label: "experts", hue: 340, pattern: /expert|moe|router|\bmlp\.gate\./i },
  { label: "attention", hue: 255, pattern: /attn|attention/i },
  { label: "feed-forward", hue: 170, pattern: /mlp|ffn|feed_forward/i },
  { label: "embedding and head", hue: 60, pattern: /embed|lm_head|output_layer|\bw[tp]e\b/i },
  { label: "other", hue: 300, pattern: /(?:)/ },
];

export type Part = (typeof PARTS)[number];

export function partOf({ name }: ReportTensor): Part {
  return PARTS.find(({ pattern }) => pattern.test(name)) as Part;
}

export function partColour({ hue }: Part, isPale = false): string {
  return isPale ? `oklch(0.88 0.055 ${hue})` : `oklch(0.76 0.12 ${hue})`;
}

export function tensorColour(tensor: ReportTensor): string {
  return partColour(partOf(tensor), tensor.group === "optimizer");
}

/** A rank has one colour throughout. Steps of the golden angle keep neighbours apart, however many there are. */
export function fileColour({ rank }: ReportFile, index: number): string {
  return `oklch(0.79 0.11 ${(255 + 137.508 * (rank ?? index)) % 360})`;
}
