import { entriesOf, type PyDict, type PyValue, tuple } from "../../encodings/pickle/values.ts";
import { pickleInline } from "../../encodings/pickle/write.ts";
import type { Segment } from "../../engine/plan.ts";
import { hidesTensors } from "../../state/tensors-only.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { internalNames, spellArray } from "./arrays.ts";
import { withChecksums } from "./checksums.ts";
import { NAME_TABLE } from "./names.ts";

/** What `paddle.save` would write for `value`. `names` says what errors call its tensors. */
export function paddleFile(value: PyValue, names: ReadonlyMap<Tensor, string>): Segment[] {
  const nameOf = (tensor: Tensor): string => names.get(tensor) ?? "a tensor in an object";
  const internalName = (tensor: Tensor): string => internalNames.get(tensor) ?? (nameOf(tensor) || "tensor");
  const array = (tensor: Tensor): PyValue => spellArray(tensor, nameOf(tensor));

  const state = entriesOf(value);
  const table: PyDict = new Map();
  for (const [key, child] of state ?? []) if (child instanceof Tensor) table.set(key, internalName(child));
  // Given a name table, paddle.load makes tensors of the keys in it and of nothing deeper.
  const isFlat = state && ![...state.values()].some((child) => hidesTensors(child));
  const parts = isFlat
    ? pickleInline(new Map([...state, [NAME_TABLE, table]]), array)
    : pickleInline(value, (tensor) => tuple(internalName(tensor), array(tensor)));
  return withChecksums(parts.map((part) => (part instanceof Tensor ? { name: nameOf(part), tensor: part } : part)));
}
