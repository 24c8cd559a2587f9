// Builds small checkpoints, and reads files back without the product.
import fs from "node:fs";
import path from "node:path";
import { expect } from "vitest";
import { execute } from "../../src/engine/execute.ts";
import { planFiles } from "../../src/engine/plan.ts";
import { RestitchError } from "../../src/errors.ts";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { safetensorsFile } from "../../src/formats/safetensors/write.ts";
import { torchArchive } from "../../src/formats/torch/write.ts";
import { flatten } from "../../src/state/tree.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import { volume, wholeBox } from "../../src/tensor/box.ts";
import { itemSize } from "../../src/tensor/dtype.ts";
import { slice } from "../../src/tensor/primitives.ts";
import { Tensor, tensorOver } from "../../src/tensor/tensor.ts";
import { sha256 } from "./fixtures.ts";

export const bytesOf = ({ buffer, byteOffset, byteLength }) => Buffer.from(buffer, byteOffset, byteLength);

/** A tensor over a typed array. */
export function tensorOf(data, shape = [data.length], dtype = "float32") {
  return tensorOver({ kind: "stored", dtype, bytes: memoryBytes(data), position: 0, length: data.byteLength }, shape);
}

/** A float32 tensor that counts up from `first`. */
export const counting = (shape, first = 0) =>
  tensorOf(
    Float32Array.from({ length: volume(shape) }, (_, index) => first + index),
    shape,
  );

export const zeros = (shape, dtype = "float32") =>
  tensorOf(new Uint8Array(volume(shape) * itemSize(dtype)), shape, dtype);

/** Plain objects become dicts, at any depth. */
export function python(value) {
  if (Array.isArray(value)) return value.map(python);
  if (value?.constructor !== Object) return value;
  return new Map(Object.entries(value).map(([key, child]) => [key, python(child)]));
}

/** Writes declared files into a folder. */
export async function writeFiles(folder, files) {
  await execute(planFiles(files), ({ name, size }) =>
    localStorage.create(path.join(folder, name), size, { sync: false }),
  );
  return folder;
}

async function writeFile(file, segments) {
  await writeFiles(path.dirname(file), [{ name: path.basename(file), segments }]);
  return file;
}

export const saveTorch = (file, state) =>
  writeFile(
    file,
    torchArchive(python(state), () => "tensor"),
  );

export const saveSafetensors = (file, tensors, metadata = undefined) =>
  writeFile(
    file,
    safetensorsFile(
      Object.entries(tensors).map(([name, tensor]) => ({ name, tensor })),
      metadata,
    ),
  );

/** A file of uint8 vectors of these lengths. They are all zeros, and take no room on the disk. */
export function sparseSafetensors(file, lengths) {
  const entries = {};
  let end = 0;
  for (const [name, length] of Object.entries(lengths)) {
    entries[name] = { dtype: "U8", shape: [length], data_offsets: [end, end + length] };
    end += length;
  }
  const header = Buffer.from(JSON.stringify(entries));
  fs.writeFileSync(file, Buffer.concat([bytesOf(BigUint64Array.of(BigInt(header.length))), header]));
  fs.truncateSync(file, 8 + header.length + end);
  return file;
}

/** Saves nested state as DCP. `cut(tensor, name)` gives the box that each rank saves. */
export function saveDcp(folder, state, cut = (tensor, _name) => [wholeBox(tensor.shape)]) {
  const ranks = [[]];
  for (const { name, path, value } of flatten(python(state))) {
    if (!(value instanceof Tensor)) {
      ranks[0].push({ kind: "object", name, path, value });
      continue;
    }
    for (const [rank, box] of cut(value, name).entries()) {
      ranks[rank] ??= [];
      ranks[rank].push({
        kind: "chunk",
        name,
        path,
        value: slice(value, box),
        offset: box.offset,
        globalShape: value.shape,
      });
    }
  }
  const shares = ranks.map((items, rank) => dcpDataFile(dataFileName(rank), items));
  return writeFiles(folder, [...shares.map(({ file }) => file), dcpIndexFile(shares.map(({ index }) => index))]);
}

/** A `cut` into at most `count` parts of one axis. */
export const along =
  (axis, count) =>
  ({ shape }) => {
    const { offset, size } = wholeBox(shape);
    if (shape.length <= axis) return [{ offset, size }];
    const step = Math.ceil(shape[axis] / count);
    return Array.from({ length: Math.ceil(shape[axis] / step) }, (_, rank) => ({
      offset: offset.with(axis, rank * step),
      size: size.with(axis, Math.min(step, shape[axis] - rank * step)),
    }));
  };

/** The header of a safetensors file, and each entry with its bytes. */
export function parseSafetensors(file) {
  const bytes = fs.readFileSync(file);
  const start = 8 + Number(bytes.readBigUInt64LE(0));
  const { __metadata__: metadata, ...header } = JSON.parse(bytes.toString("utf8", 8, start));
  const entries = Object.entries(header).map(([name, { dtype, shape, data_offsets: range }]) => [
    name,
    { dtype, shape, data: bytes.subarray(start + range[0], start + range[1]) },
  ]);
  expect(entries.reduce((sum, [, { data }]) => sum + data.length, start)).toBe(bytes.length);
  return { metadata, tensors: Object.fromEntries(entries) };
}

/** The hash of everything under a folder, by path: for showing that nothing changed. */
export function contentOf(folder) {
  const hashOf = (file) => (fs.lstatSync(file).isFile() ? sha256(fs.readFileSync(file)) : "no file");
  const names = fs.readdirSync(folder, { recursive: true, encoding: "utf8" }).sort();
  return Object.fromEntries(names.map((name) => [name, hashOf(path.join(folder, name))]));
}

export function flipBit(file, position, bit = 0) {
  const bytes = fs.readFileSync(file);
  bytes[position] ^= 1 << bit;
  fs.writeFileSync(file, bytes);
}

/** The `RestitchError` that a call must fail with. */
export async function refusal(promise) {
  const error = await promise.then(
    () => "it succeeded",
    (thrown) => thrown,
  );
  expect(error).toBeInstanceOf(RestitchError);
  return error;
}
