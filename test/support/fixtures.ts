// The checkpoints that real frameworks wrote, and what those frameworks say is in them.

import { createHash } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { expect } from "vitest";
import { hashTensors } from "../../src/engine/read.ts";
import { locateSource } from "../../src/formats/locate-source.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { isTensorEntry } from "../../src/state/entry.ts";
import { scratch } from "./scratch.ts";

export const FIXTURES = fileURLToPath(new URL("../fixtures", import.meta.url));

export const readJson = (file) => JSON.parse(fs.readFileSync(file, "utf8"));

export const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");

/** Every case, as in "dcp/objects". */
export function fixtureNames(prefix = "") {
  return fs
    .readdirSync(FIXTURES, { recursive: true, encoding: "utf8" })
    .filter((file) => path.basename(file) === "expected.json" && file.startsWith(prefix))
    .map((file) => path.dirname(file))
    .sort();
}

/** A case's logical view, the path a user would give as `source`, and as `raw` its stored view where that differs. */
export function fixture(name) {
  const folder = path.join(FIXTURES, name);
  const stored = readJson(path.join(folder, "expected.json"));
  const logical = path.join(folder, "expected-logical.json");
  const views = fs.existsSync(logical) ? { ...readJson(logical), raw: stored } : stored;
  return { ...views, folder, source: path.join(folder, stored.path) };
}

/** The path of a copy of a case, for a test to damage. */
export function copyOfFixture(name) {
  const { folder, source } = fixture(name);
  const copy = scratch();
  fs.cpSync(folder, copy, { recursive: true });
  return path.join(copy, path.relative(folder, source));
}

/** A checkpoint's tensors, described as in expected.json. */
export async function describeTensors(source, options = {}) {
  const snapshot = await openSnapshot(await locateSource(source), options);
  const slots = snapshot.entries.filter(isTensorEntry).map(({ name, value }) => ({ name, tensor: value }));
  const hashes = await hashTensors(slots);
  return Object.fromEntries(
    slots.map(({ name, tensor: { dtype, shape } }, index) => [name, { dtype, shape, sha256: hashes[index] }]),
  );
}

export const pick = (tensors, keep) =>
  Object.fromEntries(Object.entries(tensors).filter(([name, tensor]) => keep(name, tensor)));

/** Megatron has two spellings for each of a layer's norms; either is right. */
const canonical = (name) =>
  name
    .replace(/(decoder\.layers\.\d+)\.self_attention\.linear_qkv\.layer_norm_/, "$1.input_layernorm.")
    .replace(/(decoder\.layers\.\d+)\.mlp\.linear_fc1\.layer_norm_/, "$1.pre_mlp_layernorm.");

/** What expected.json leaves out: each parameter's step count, the generators' state, and a head that is tied. */
const isUnlisted = (name, { sha256 }, expected) =>
  /\.step$|^rng_state\./.test(name) ||
  (name.endsWith("lm_head.weight") && Object.values(expected).some((tensor) => tensor.sha256 === sha256));

/** The expected tensors are there and equal, and no others are. */
export function expectTensors(actual, expected) {
  expectTensorsAmong(actual, expected);
  const listed = new Set(Object.keys(expected).map(canonical));
  const extra = pick(actual, (name, tensor) => !listed.has(canonical(name)) && !isUnlisted(name, tensor, expected));
  expect(Object.keys(extra), "tensors that were not expected").toEqual([]);
}

/** For a list that is only a part of what a checkpoint holds. */
export function expectTensorsAmong(actual, expected) {
  const summary = (tensor) => tensor && `${tensor.dtype} [${tensor.shape}] ${tensor.sha256}`;
  const found = new Map(Object.entries(actual).map(([name, tensor]) => [canonical(name), tensor]));
  const names = Object.keys(expected);
  expect(names).not.toEqual([]);
  expect(names.map((name) => `${name} ${summary(found.get(canonical(name)))}`)).toEqual(
    names.map((name) => `${name} ${summary(expected[name])}`),
  );
}

function leaves(value, name, ancestors = []) {
  if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) return [[name, `${value}`]];
  if (value === null || typeof value !== "object") return [[name, value]];
  if (ancestors.includes(value) || ArrayBuffer.isView(value)) return [];
  return Object.entries(value).flatMap(([key, child]) =>
    leaves(child, name ? `${name}.${key}` : key, [...ancestors, value]),
  );
}

/** Every expected value is in an open checkpoint's `objects`. */
export function expectObjects(objects, expected = {}) {
  const found = new Map([...objects].flatMap(([name, value]) => leaves(value, name)));
  expect(leaves(expected, "").filter(([name, value]) => found.get(name) !== value)).toEqual([]);
}
