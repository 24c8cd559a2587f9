import fs from "node:fs";
import path from "node:path";
import { expect } from "vitest";
import { openContainers, unpacked } from "../../src/engine/unpack.ts";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../src/formats/dcp/write.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { convert, verify } from "../../src/index.ts";
import { locate } from "../../src/storage/locate.ts";
import { itemSize } from "../../src/tensor/dtype.ts";
import { slice } from "../../src/tensor/primitives.ts";
import { rootOf } from "../../src/tensor/source.ts";
import { counting, flipBit, refusal, tensorOf, writeFiles } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";

export const inScratch = (name) => path.join(scratch(), name);

export const floats = (...values) => tensorOf(Float32Array.from(values));

/** Where the first element of the last piece of a weight matrix is stored, or of the tensor with this name. */
export async function findElement(source, name = undefined) {
  const { entries } = await openSnapshot(await locate(source));
  const isMatrix = ({ role, value }) => role.kind === "weight" && value.shape?.length === 2 && value.count > 0;
  const entry = entries.find((each) => (name === undefined ? isMatrix(each) : each.name === name));
  await openContainers([entry.value]);
  const piece = unpacked(entry.value).pieces.at(-1);
  const { bytes, position, dtype } = rootOf(piece.source);
  return { tensor: entry.name, file: bytes.name, position: position + piece.start * itemSize(dtype), piece };
}

export async function flipElement(source, name = undefined) {
  const found = await findElement(source, name);
  flipBit(found.file, found.position + 1, 6);
  return found;
}

export async function kindsFound(source, options = {}) {
  const { ok, findings } = await verify(source, options);
  expect(ok).toBe(findings.length === 0);
  return [...new Set(findings.map(({ kind }) => kind))];
}

/** The error with which `convert` must refuse a source, having written nothing. */
export async function convertRefusal(source, options = {}) {
  const destination = inScratch("out");
  const error = await refusal(convert(source, destination, { to: "torch", sync: false, ...options }));
  expect(fs.readdirSync(path.dirname(destination))).toEqual([]);
  return error;
}

export const chunk = (name, whole, box = { offset: whole.shape.map(() => 0), size: whole.shape }) => ({
  kind: "chunk",
  name,
  path: [name],
  value: slice(whole, box),
  offset: box.offset,
  globalShape: whole.shape,
});

/** A DCP folder from each rank's items. */
function saveRanks(folder, ranks) {
  const shares = ranks.map((items, rank) => dcpDataFile(dataFileName(rank), items));
  return writeFiles(folder, [...shares.map(({ file }) => file), dcpIndexFile(shares.map(({ index }) => index))]);
}

/** As FSDP saves Adam: each parameter in rows over two ranks, and the step counts dealt to the ranks in turn. */
export function saveAdam(folder, steps) {
  const ranks = [[], []];
  for (const [index, step] of steps.entries()) {
    const names = [`model.p${index}`, `optimizer.state.p${index}.exp_avg`];
    for (const rank of [0, 1]) {
      for (const name of names)
        ranks[rank].push(chunk(name, counting([2, 2], step), { offset: [rank, 0], size: [1, 2] }));
    }
    ranks[index % 2].push(chunk(`optimizer.state.p${index}.step`, tensorOf(Float32Array.of(step), [])));
  }
  return saveRanks(folder, ranks);
}

export function setTimes(folder, secondsAgo, wanted = (_name) => true) {
  const time = Date.now() / 1000 - secondsAgo;
  for (const name of fs.readdirSync(folder, { recursive: true, encoding: "utf8" }).filter(wanted)) {
    fs.utimesSync(path.join(folder, name), time, time);
  }
}
