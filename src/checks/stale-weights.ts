// A model's folder may hold its weights twice, such as in safetensors and in .bin files. A loader takes one form without
// looking at the other, so if they differ it may take the old one.
import { examine } from "../engine/execute.ts";
import { Comparison } from "../engine/probes.ts";
import { RestitchError } from "../errors.ts";
import { type Entry, isTensorEntry } from "../state/entry.ts";
import { READ_ONLY } from "../storage/read-only.ts";
import { sameShape, wholeBox } from "../tensor/box.ts";
import { isFloat } from "../tensor/dtype.ts";
import { slice } from "../tensor/primitives.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Subject } from "./check.ts";
import type { Findings } from "./findings.ts";
import { ROUNDING } from "./masters.ts";
import { firstFileOf, readableEntries } from "./pieces.ts";

const SAMPLE_BYTES = 2 ** 12;

/** Training changes nearly every element of a weight, so its first rows tell. */
function firstRows(tensor: Tensor): Tensor {
  const { shape, byteLength } = tensor;
  if (byteLength <= SAMPLE_BYTES) return tensor;
  const rows = Math.ceil((shape[0] * SAMPLE_BYTES) / byteLength);
  return slice(tensor, wholeBox(shape.with(0, rows)));
}

export async function checkOtherCopies(subject: Subject, findings: Findings): Promise<void> {
  const { snapshot, place, wanted, cost, reading } = subject;
  const copies = snapshot.evidence?.otherCopies ?? [];
  // A download takes only the form that is read.
  if (copies.length === 0 || (cost !== "all-data" && place.storage.create === READ_ONLY.create)) return;
  const own = new Map(
    readableEntries((wanted ?? snapshot.entries).filter(isTensorEntry)).map((it) => [it.name, it.value]),
  );
  const part = cost === "all-data" ? (tensor: Tensor): Tensor => tensor : firstRows;
  for (const { file, read } of copies) {
    const entries = await read().catch((error): readonly Entry[] => {
      if (!(error instanceof RestitchError) || error.code === "io") throw error;
      findings.unchecked.add(`${file} does not open, so it was not compared with the weights that were read`);
      return [];
    });
    const pairs = readableEntries(entries.filter(isTensorEntry)).flatMap(({ name, value: other }) => {
      const tensor = own.get(name);
      // A quantized copy has other values by design.
      const isComparable =
        tensor && [tensor, other].every(({ dtype, count }) => count > 0 && isFloat(dtype) && !/^float[48]/.test(dtype));
      return isComparable ? { name, tensor, other } : [];
    });
    let odd = pairs.find(({ tensor, other }) => !sameShape(tensor.shape, other.shape));
    const probes = (odd ? [] : pairs).map(({ name, tensor, other }) => {
      const roundings =
        tensor.dtype === other.dtype ? [] : [tensor, other].flatMap(({ dtype }) => ROUNDING[dtype] ?? []);
      const [rtol, atol] = (["rtol", "atol"] as const).map((key) => Math.max(0, ...roundings.map((it) => it[key])));
      return new Comparison({ name, tensor: part(tensor) }, { name, tensor: part(other) }, { rtol, atol });
    });
    await examine({ ...reading, onProgress: undefined, probes, checkShare: Number.POSITIVE_INFINITY });
    odd ??= pairs[probes.findIndex(({ count }) => count > 0)];
    if (!odd) continue;
    findings.add({
      kind: "stale-weights",
      reason: `the folder holds this weight twice, and it differs from that in ${firstFileOf(odd.tensor)}, which loaders take`,
      file,
      tensor: odd.name,
      hint: "One of the two is left from an earlier save: remove it",
    });
  }
}
