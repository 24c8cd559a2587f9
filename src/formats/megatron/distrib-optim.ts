// The form of `distrib_optim.pt`: for each buffer, an array for each kind of state, with no names.
import { entriesOf, itemsOf, lookup, type PyDict, type PyValue, tuple } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { isShape } from "../../tensor/box.ts";
import { concat, narrow } from "../../tensor/compose.ts";
import type { DType } from "../../tensor/dtype.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { dtypeGlobal, dtypeOf } from "../torch/tensors.ts";

export const DISTRIB_OPTIM_FILE = "distrib_optim.pt";
/** Where a running job of ours records each parameter's name and place. Megatron ignores it. */
export const NAMES_KEY = "restitch_names";

export interface FlatBuffer {
  /** The dtype of its parameters, which is `uint8` for FP8 ones. The legacy form does not say. */
  readonly parameterDType: DType | undefined;
  readonly gradientDType: DType | undefined;
  /** Its buckets end to end, without their end padding, by the name of the state. `param` is the master weight. */
  readonly states: ReadonlyMap<string, Tensor>;
  /** Where the form records them. */
  readonly bucketLengths?: readonly number[];
  /** What is under `NAMES_KEY`. */
  readonly names?: PyValue;
}

function malformed(what: string): RestitchError {
  return new RestitchError("damaged", `it is not the state of a distributed optimizer: ${what}`);
}

/** The buffers of each chained optimizer, or `undefined` for one whose state another rank saves. */
export function parseDistribOptim(file: PyValue): (FlatBuffer[] | undefined)[] {
  return (Array.isArray(file) ? file : [file]).map((state) => (state === null ? undefined : parseBuffers(state)));
}

function parseBuffers(state: PyValue): FlatBuffer[] {
  const entries = entriesOf(state);
  if (!entries) throw malformed("it holds no dict");
  const indexes = [...entries.keys()].filter((key) => typeof key === "number").sort((a, b) => a - b);
  return indexes.flatMap((index) =>
    Array.from(entriesOf(entries.get(index)) ?? [], ([key, arrays], position): FlatBuffer => {
      const dtypes = itemsOf(key) ?? [null, key];
      // Keys that are tuples or dtypes are equal by value, so the lengths are found by position.
      const lengths = itemsOf(
        [...(entriesOf(lookup(state, "per_bucket_numel_unpadded", index))?.values() ?? [])][position],
      );
      const states = new Map<string, Tensor>();
      let bucketLengths: number[] | undefined;
      for (const [name, array] of entriesOf(arrays) ?? []) {
        if (name === "numel_unpadded" || name === "step" || name === NAMES_KEY) continue;
        if (array instanceof Tensor && array.shape.length === 1) {
          states.set(String(name), array);
          continue;
        }
        const buckets = unpadLegacyBuckets(array, lengths);
        states.set(String(name), concat(buckets, 0));
        if (lengths) bucketLengths = buckets.map(({ count }) => count);
      }
      const names = lookup(arrays, NAMES_KEY);
      return { parameterDType: dtypeOf(dtypes[0]), gradientDType: dtypeOf(dtypes[1]), states, bucketLengths, names };
    }),
  );
}

function unpadLegacyBuckets(arrays: PyValue, lengths: PyValue[] | undefined): Tensor[] {
  const buckets = itemsOf(arrays) ?? [];
  if (buckets.length === 0 || !buckets.every((bucket) => bucket instanceof Tensor && bucket.shape.length === 1))
    throw malformed("a state is neither an array nor a list of them");
  if (!lengths) return buckets as Tensor[];
  if (!isShape(lengths) || lengths.length !== buckets.length) throw malformed("its bucket lengths do not fit");
  return buckets.map((bucket, index) => narrow(bucket as Tensor, 0, 0, lengths[index]));
}

/** One optimizer's state in the coalesced form. */
export function formatBuffers(buffers: readonly FlatBuffer[]): PyDict {
  const state: PyDict = new Map([["buckets_coalesced", true]]);
  for (const [index, { parameterDType = "float32", gradientDType = "float32", states, names }] of buffers.entries()) {
    const [{ count }] = states.values();
    const arrays = new Map<PyValue, PyValue>([...states, ["numel_unpadded", count]]);
    if (names !== undefined) arrays.set(NAMES_KEY, names);
    state.set(index, new Map([[tuple(dtypeGlobal(parameterDType), dtypeGlobal(gradientDType)), arrays]]));
  }
  return state;
}
