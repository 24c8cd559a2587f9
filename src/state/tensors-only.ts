import { PyObject, type PyValue, reachableFrom } from "../encodings/pickle/values.ts";
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";

import { Tensor } from "../tensor/tensor.ts";
import { type Entry, isTensorEntry, type TensorEntry } from "./entry.ts";
import type { Report } from "./report.ts";
import { repr } from "./repr.ts";

/** For formats that hold no objects. An object that is really a tensor is refused, since leaving it out is no small loss. */
export function tensorsOnly(entries: readonly Entry[], report: Report, origin: string): TensorEntry[] {
  return report.keep(entries, (entry) => {
    if (isTensorEntry(entry)) return undefined;
    assertNotForeign(entry, origin);
    return hidesTensors(entry.value)
      ? "an object with tensors inside, which only torch and dcp can hold"
      : "not a tensor";
  }) as TensorEntry[];
}

/** Whether `value` is no tensor, and has some inside. */
export function hidesTensors(value: PyValue): boolean {
  return !(value instanceof Tensor) && tensorsIn(value).length > 0;
}

export function tensorsIn(value: PyValue): Tensor[] {
  return value instanceof Tensor ? [value] : [...reachableFrom(value)].filter((it) => it instanceof Tensor);
}

/** Why a checkpoint may seem to have no tensors, as after `torch.save(model)`. */
export function hintOfHidden(entries: readonly Entry[]): string | undefined {
  if (!entries.some(({ value }) => hidesTensors(value))) return undefined;
  return "It has tensors inside a pickled object, such as a whole module. Save its state_dict() instead";
}

export function assertNotForeign({ name, value }: Entry, origin: string): void {
  if (!isForeignTensor(value)) return;
  const reason = `it is sparse, quantized or one rank's shard, not a dense tensor: ${repr(value, 2)}`;
  const hint = `Leave it out with ${option("exclude")}`;
  throw new RestitchError("unsupported", reason, { file: origin, tensor: name, hint });
}

/** Whether `value` is a tensor of a kind that stays an inert record: sparse, quantized, meta or a subclass. */
export function isForeignTensor(value: PyValue): boolean {
  return value instanceof PyObject && /^torch\.(_utils|_tensor)\._rebuild_/.test(value.type);
}
