import { objectOf } from "../encodings/pickle/values.ts";
import { isTensorEntry } from "../state/entry.ts";
import type { Subject } from "./check.ts";
import type { Findings } from "./findings.ts";
import { firstFileOf } from "./pieces.ts";

const WEIGHT_NAME = /(^|[._])weight\d*$|(^|\.)lora_/;

/**
 * Under ZeRO-3 and FSDP a parameter that was not gathered has shape [0]. Empty tensors are fine as such: a layer with
 * no width keeps its other axes, and an absent bias may be stored as one.
 */
export function checkPlaceholders(subject: Pick<Subject, "snapshot" | "wanted">, findings: Findings): void {
  const { snapshot, wanted } = subject;
  if (snapshot.evidence?.storesPlaceholders) return;
  if (!wanted && snapshot.entries.length === 0 && snapshot.naming === "hf")
    findings.add({ kind: "placeholder", reason: "it is an empty placeholder: the model holds no weights" });
  const entries = wanted ?? snapshot.entries;
  const files = new Set(entries.filter(isTensorEntry).flatMap(({ value }) => firstFileOf(value) ?? []));
  const file = files.size === 1 ? [...files][0] : undefined;
  for (const entry of entries) {
    const { name, role, value } = entry;
    if (role?.kind === "optimizer" || !WEIGHT_NAME.test(name)) continue;
    const isEmpty = isTensorEntry(entry) && entry.value.shape.length === 1 && entry.value.count === 0;
    if (!isEmpty && !objectOf(value, "torch._utils._rebuild_meta_tensor_no_storage")) continue;
    findings.add({
      kind: "placeholder",
      reason: `it is an empty placeholder ${isEmpty ? "of shape [0]" : "on the meta device"}, not a weight`,
      file,
      tensor: name,
      hint: "The model was saved without gathering its parameters, as happens under ZeRO-3 and FSDP. Convert the trainer's own checkpoint",
    });
  }
}
