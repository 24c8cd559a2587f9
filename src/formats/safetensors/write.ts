import type { LateBytes, Segment, Slot } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_HEADER_BYTES } from "../../limits.ts";
import { option } from "../../option-names.ts";
import { itemSize } from "../../tensor/dtype.ts";
import { blankChecksums, CHECKSUMS_KEY, fillChecksums } from "./checksums.ts";
import { CODES, METADATA_KEY, PAIRED } from "./dtypes.ts";

/** The segments of a safetensors file, with a checksum of each tensor. Names must be distinct. */
export function safetensorsFile(
  slots: readonly Slot[],
  metadata: Record<string, string> = { format: "pt" },
): Segment[] {
  // Wider dtypes come first, which keeps every tensor aligned with no padding.
  const ordered = slots
    .map(({ name, tensor }) => ({ name, tensor, checksum: true }))
    .sort((a, b) => itemSize(b.tensor.dtype) - itemSize(a.tensor.dtype));
  const notes = Object.entries(metadata)
    .filter(([key]) => key !== CHECKSUMS_KEY)
    .map(([key, value]) => `${JSON.stringify(key)}:${JSON.stringify(value)}`);
  const fields = [`"${METADATA_KEY}":{${[...notes, blankChecksums(slots.length)].join(",")}}`];
  let end = 0;
  for (const { name, tensor } of ordered) {
    const { dtype, shape, byteLength } = tensor;
    const code = CODES.get(dtype);
    if (!code || name === METADATA_KEY || (dtype === PAIRED && shape.length === 0)) {
      const reason = `safetensors cannot store ${name === METADATA_KEY ? "this name" : dtype}`;
      const hint = `Leave it out with ${option("exclude")}, or convert to torch or dcp`;
      throw new RestitchError("unsupported", reason, { tensor: name, hint });
    }
    const stored = dtype === PAIRED ? shape.with(-1, 2 * shape[shape.length - 1]) : shape;
    fields.push(
      `${JSON.stringify(name)}:${JSON.stringify({ dtype: code, shape: stored, data_offsets: [end, end + byteLength] })}`,
    );
    end += byteLength;
  }
  const json = Buffer.from(`{${fields.join(",")}}`);
  if (json.length > MAX_HEADER_BYTES) {
    throw new RestitchError("unsupported", `${slots.length} tensors need a header larger than safetensors allows`);
  }
  const header = Buffer.alloc(8 + Math.ceil(json.length / 8) * 8, " ");
  header.writeBigUInt64LE(BigInt(header.length - 8));
  json.copy(header, 8);
  const render: LateBytes["render"] = (crcOf) => {
    const filled = Buffer.from(header);
    fillChecksums(filled.subarray(8), ordered.map(crcOf));
    return filled;
  };
  return [{ length: header.length, needs: "all", render }, ...ordered];
}
