// The keys of `torch_dist`, which stack layers and experts on leading axes.
import { reshape, split } from "../../tensor/compose.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { AFTER_LIST } from "./names.ts";

const STACKED_LAYERS = new RegExp(`(?<=(?:(?:^|\\.)(?:de|en)coder\\.layers|${AFTER_LIST})\\.)(?!\\d+\\.)`);
const NUMBERED_LAYER = new RegExp(`(?<=(?:\\.layers|${AFTER_LIST})\\.)(\\d+)\\.`);
const STACKED_EXPERTS = /(?<=\.experts\.)experts\./;
const NUMBERED_EXPERT = /(?<=\.experts\.)local_experts\.(\d+)\./;

/** How many leading axes of what is stored under `key` count layers or experts. */
function stackedAxes(key: string): number {
  return [STACKED_LAYERS, STACKED_EXPERTS].filter((pattern) => pattern.test(key)).length;
}

/** The logical name of what lies at `index` on a key's leading axes. */
export function nameAt(key: string, index: readonly number[]): string {
  const waiting = [...index];
  return key
    .replace(STACKED_LAYERS, () => `${waiting.shift()}.`)
    .replace(STACKED_EXPERTS, () => `local_experts.${waiting.shift()}.`)
    .replace(/(?<=\.experts\.)(?=\d+\.)/, "local_experts.");
}

/** The inverse of `nameAt`. */
export function keyOf(name: string, stacksLayers: boolean): { key: string; index: number[] } {
  const index: number[] = [];
  const taking = (replacement: string) => (_: string, digits: string) => {
    index.push(Number(digits));
    return replacement;
  };
  const key = (stacksLayers ? name.replace(NUMBERED_LAYER, taking("")) : name).replace(
    NUMBERED_EXPERT,
    taking("experts."),
  );
  return { key, index };
}

/** A stored tensor's layers and experts, each under its logical name. */
export function* unstack(key: string, tensor: Tensor, index: readonly number[] = []): Generator<[string, Tensor]> {
  if (index.length === stackedAxes(key)) {
    yield [nameAt(key, index), tensor];
    return;
  }
  for (const [at, part] of split(tensor, 0, Array(tensor.shape[0]).fill(1)).entries())
    yield* unstack(key, reshape(part, part.shape.slice(1)), [...index, at]);
}

/** An object is one cell of a grid, and its name says which. */
export function objectName(key: string, index: readonly number[], grid: readonly number[]): string {
  return `${key}/shard_${index.length > 0 ? `${index.join(".")}_${grid.join(".")}` : "0_1"}`;
}

export function parseObjectName(name: string): { key: string; index: number[] } | undefined {
  const [, key, index] = /^(.*)\/shard_([\d.]+)_[\d.]+$/.exec(name) ?? [];
  return key === undefined ? undefined : { key, index: index.split(".").map(Number) };
}
