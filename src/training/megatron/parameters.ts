// The parameters of a Megatron job as one rank sees them, and the arrays that hold their optimizer state.
import { RestitchError } from "../../errors.ts";
import { NAMES_KEY } from "../../formats/megatron/distrib-optim.ts";
import { isShape, volume } from "../../tensor/box.ts";
import { tensorData } from "../../tensor/data.ts";
import { type DType, type FloatDType, isDType, isFloat, isNarrowFloat, itemSize } from "../../tensor/dtype.ts";

/** A trained parameter, as this model-parallel rank holds it. */
export interface MegatronParameter {
  /** Its key in this rank's `model`. */
  readonly name: string;
  /** The shape of this rank's part. */
  readonly shape: readonly number[];
  /** The model's dtype. A float8 one, or `uint8`, is a weight that is kept in FP8. */
  readonly dtype: DType;
  /** Its virtual pipeline stage. The default is 0. */
  readonly chunk?: number;
  /** Whether it is an embedding of which another pipeline rank holds a copy. */
  readonly tied?: boolean;
  /** Whether it is an expert, under expert parallelism. */
  readonly expertParallel?: boolean;
}

/** The run of a parameter's row-major elements whose optimizer state this rank keeps. */
export interface OwnedState {
  readonly parameter: MegatronParameter;
  readonly start: number;
  readonly length: number;
  /** An array of `length` elements for each state. Saving reads them, and loading fills them. */
  readonly state: Readonly<Record<string, Float32Array | Float64Array | Uint16Array>>;
}

export type StateTypes = Readonly<Record<string, FloatDType>>;

export const ADAM_STATES: StateTypes = { param: "float32", exp_avg: "float32", exp_avg_sq: "float32" };
const RESERVED_NAMES = ["step", "numel_unpadded", NAMES_KEY];

/** Each virtual stage numbers its layers from 0, so a name alone may repeat. */
export function keyOf({ name, chunk = 0 }: Pick<MegatronParameter, "name" | "chunk">): string {
  return chunk > 0 ? `model${chunk}.${name}` : name;
}

export function withCount(parameter: MegatronParameter): { parameter: MegatronParameter; count: number } {
  return { parameter, count: volume(parameter.shape) };
}

export function assertParameters(parameters: readonly MegatronParameter[]): void {
  const seen = new Set<string>();
  for (const parameter of parameters) {
    const { name, shape, dtype, chunk = 0 } = parameter;
    if (typeof name !== "string" || !isShape(shape) || !isDType(dtype) || !isShape([chunk]))
      throw new RestitchError(
        "invalid",
        `a parameter has a name, a shape and a dtype, unlike ${JSON.stringify(parameter)}`,
      );
    if (seen.has(keyOf(parameter)))
      throw new RestitchError("invalid", "it is listed twice", { tensor: name, hint: "Give each stage its `chunk`" });
    seen.add(keyOf(parameter));
  }
}

export function assertStateTypes(states: StateTypes): void {
  if (Object.keys(states).length === 0) throw new RestitchError("invalid", "`states` names no state");
  for (const [name, dtype] of Object.entries(states)) {
    if (RESERVED_NAMES.includes(name)) throw new RestitchError("invalid", `a state cannot be called ${name}`);
    if (!isFloat(dtype)) throw new RestitchError("invalid", `state ${name} needs a floating dtype, not ${dtype}`);
  }
}

export function mapStates<A, B>(states: Readonly<Record<string, A>>, change: (value: A) => B): Record<string, B> {
  return Object.fromEntries(Object.entries(states).map(([name, value]) => [name, change(value)]));
}

export function allocate(states: StateTypes, length: number): OwnedState["state"] {
  return mapStates(
    states,
    (dtype) => tensorData(dtype, [length], new ArrayBuffer(length * itemSize(dtype))).data as Float32Array,
  );
}

/** Megatron keeps FP8 weights as bytes. */
export function bufferDType({ dtype }: MegatronParameter): DType {
  return isNarrowFloat(dtype) ? "uint8" : dtype;
}
