import { RestitchError } from "../../errors.ts";
import type { Weights } from "../../models/weights.ts";
import { option } from "../../option-names.ts";
import type { TensorEntry } from "../../state/entry.ts";
import type { DType } from "../../tensor/dtype.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { type AdapterConfig, parametersTargeted } from "./config.ts";
import { type Factors, wrappedModule } from "./names.ts";

export const MERGEABLE: readonly DType[] = ["float16", "bfloat16", "float32"];

export interface Adapter {
  readonly origin: string;
  /** Whether it lies in one checkpoint with its base. */
  readonly isInside: boolean;
  readonly config: AdapterConfig;
  readonly factors: ReadonlyMap<string, Factors>;
  /** Tensors that were trained in full, with no factors. */
  readonly replacements: Weights;
  /** Those among them that are known to be copies of their own, which no tie binds. */
  readonly copies: ReadonlySet<string>;
}

/** One matrix of the base, and what the adapter makes of it in float32. */
export interface Update {
  readonly name: string;
  readonly before: Tensor;
  readonly after: Tensor;
}

/** The weights that the factors under `key` may be for, in the adapter's names. */
export function possibleTargets(config: AdapterConfig, key: string): string[] {
  const module = wrappedModule(key);
  return [`${module}.weight`, ...parametersTargeted(config, module)];
}

export function assertMergeable(file: string, entries: readonly TensorEntry[]): void {
  for (const { name: tensor, value } of entries) {
    if (MERGEABLE.includes(value.dtype)) continue;
    const hint = value.dtype.startsWith("float8")
      ? `Add ${option("dequantize")}`
      : `Merging works on ${MERGEABLE.join(", ")}`;
    throw new RestitchError("unsupported", `it is ${value.dtype}, and cannot be merged`, { file, tensor, hint });
  }
}

/** For an adapter's tensor that does not fit the base. */
export function mismatch(file: string, tensor: string, reason: string): RestitchError {
  return new RestitchError("invalid", reason, { file, tensor, hint: "The adapter may be for another model" });
}
