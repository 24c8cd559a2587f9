import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { open } from "../../src/index.ts";
import { scratch } from "../support/scratch.ts";

type Stored = { dtype: string; shape: number[]; data: ArrayBufferView };

export const fixture = (name) => fileURLToPath(new URL(`../fixtures/${name}`, import.meta.url));
export const readJson = (...parts) => JSON.parse(fs.readFileSync(path.join(...parts), "utf8"));
export const fresh = (name = "out") => path.join(scratch(), name);

export const floats = (shape, at) => ({
  dtype: "F32",
  shape,
  data: Float32Array.from({ length: shape.reduce((a, b) => a * b, 1) }, (_, index) => at(index)),
});

/** A folder with one safetensors file, and JSON or text files beside it. */
export function folderOf(file, tensors, sideFiles = {}) {
  const folder = scratch();
  let end = 0;
  const header = Object.entries<Stored>(tensors).map(([name, { dtype, shape, data }]) => {
    end += data.byteLength;
    return [name, { dtype, shape, data_offsets: [end - data.byteLength, end] }];
  });
  const text = Buffer.from(JSON.stringify(Object.fromEntries(header)));
  const parts = [new BigUint64Array([BigInt(text.length)]), ...Object.values<Stored>(tensors).map(({ data }) => data)];
  const [length, ...data] = parts.map(({ buffer }) => Buffer.from(buffer));
  fs.writeFileSync(path.join(folder, file), Buffer.concat([length, text, ...data]));
  for (const [name, content] of Object.entries(sideFiles)) {
    fs.writeFileSync(path.join(folder, name), typeof content === "string" ? content : JSON.stringify(content));
  }
  return folder;
}

/** Every tensor's elements, as plain arrays. */
export async function valuesIn(target) {
  const values: Record<string, number[]> = {};
  for (const [name, tensor] of (await open(target)).tensors)
    values[name] = Array.from((await tensor.read()).data as Float32Array);
  return values;
}
