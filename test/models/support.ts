import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { hashTensors } from "../../src/engine/read.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { open } from "../../src/index.ts";
import { isTensorEntry } from "../../src/state/entry.ts";
import { locate } from "../../src/storage/locate.ts";

export const fixturePath = (...parts) => path.join(fileURLToPath(new URL("../fixtures", import.meta.url)), ...parts);

export const readJson = (...parts) => JSON.parse(fs.readFileSync(path.join(...parts), "utf8"));

/** What a user would pass for a case such as "hf/mixtral". */
export const sourceOf = (name) => fixturePath(name, readJson(fixturePath(name), "expected.json").path);

/** Writes float32 tensors, given as `[shape, values]`. Without values they count up from a start of their own. */
export function writeTensors(file, tensors) {
  const header = {};
  const buffers = [];
  let end = 0;
  for (const [index, [name, [shape, values]]] of Object.entries<[number[], number[]?]>(tensors).entries()) {
    const count = shape.reduce((a, b) => a * b, 1);
    const data = Float32Array.from(values ?? Array.from({ length: count }, (_, at) => index * 1000 + at));
    header[name] = { dtype: "F32", shape, data_offsets: [end, end + data.byteLength] };
    end += data.byteLength;
    buffers.push(Buffer.from(data.buffer));
  }
  const text = Buffer.from(JSON.stringify(header));
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text, ...buffers]));
  return file;
}

/** Float32 tensors, as `[shape, values]`. */
export async function readTensors(source) {
  const tensors = {};
  for (const [name, tensor] of (await open(source)).tensors) {
    tensors[name] = [[...tensor.shape], [...(await tensor.read()).data]];
  }
  return tensors;
}

/** Each tensor's dtype, shape and hash, as in expected.json. */
export async function describeTensors(source) {
  const entries = (await openSnapshot(await locate(source), {})).entries.filter(isTensorEntry);
  const hashes = await hashTensors(entries.map(({ name, value }) => ({ name, tensor: value })));
  return Object.fromEntries(
    entries.map(({ name, value }, index) => [name, { dtype: value.dtype, shape: value.shape, sha256: hashes[index] }]),
  );
}
