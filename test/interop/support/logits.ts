import { expect } from "vitest";

export function distance(found, wanted) {
  expect(found.length).toBe(wanted.length);
  expect(found.length).toBeGreaterThan(0);
  return found.reduce((most, value, at) => Math.max(most, Math.abs(value - wanted[at])), 0);
}

/** A Megatron checkpoint, with the flags that its conversion said to load it with. */
export function withPrintedFlags(output, warnings) {
  const printed = (start) =>
    warnings.find((warning) => warning.startsWith(start))?.match(/--.*?(?=, which| \(and without|$)/)[0] ?? "";
  return { output, layoutFlags: printed("load it in Megatron"), modelFlags: printed("start Megatron") };
}

/** Nothing about the model comes from the test: only the checkpoint's args, and the flags that were printed. */
export const fromArgs = ({ output, layoutFlags, modelFlags }, vocabulary) =>
  `--load ${output} --use-checkpoint-args --vocab-size ${vocabulary} ${layoutFlags} ${modelFlags}`;
