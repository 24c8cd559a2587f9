import assert from "node:assert/strict";
import { expect, test } from "vitest";
import { unpickle } from "../../src/encodings/pickle/read.ts";
import { call, float, PyFloat, PyGlobal, PyObject, PyTuple, tuple } from "../../src/encodings/pickle/values.ts";
import { pickle } from "../../src/encodings/pickle/write.ts";
import { RestitchError } from "../../src/errors.ts";
import { forSeeds } from "../support/random.ts";

const FLOATS = [0, -0, 1, 0.1, 1e300, 5e-324, 2 ** 53, Number.NaN, Number.NEGATIVE_INFINITY];
const TEXTS = ["", "a", "__proto__", "10", "é", "\0\n", "😀", "\ufffd", "\ud800 ", " \udc80", "x".repeat(300)];

function randomInteger(random) {
  const value =
    (1n << BigInt(random.pick([0, 7, 8, 15, 16, 31, 32, 47, 53, 63, 64, 2047]))) + BigInt(random.int(-1, 1));
  const signed = random.chance(0.5) ? -value : value;
  return Number.isSafeInteger(Number(signed)) ? Number(signed) : signed;
}

/** `made` holds the containers so far, finished or not, so that some are shared and some hold themselves. */
function randomValue(random, depth, made = []) {
  const several = (make) => Array.from({ length: random.int(0, 5) }, make);
  const inner = () => randomValue(random, depth - 1, made);
  const fill = (entries) => {
    const keys = new Map(several(() => randomValue(random, 0)).map((key) => [spell(key), key]));
    for (const key of keys.values()) entries.set(key, inner());
    return entries;
  };
  const kept = (container) => made[made.push(container) - 1];
  const leaves = [
    () => random.pick([null, true, false]),
    () => randomInteger(random),
    () => float(random.pick(FLOATS)),
    () => several(() => random.pick(TEXTS)).join(""),
    () => Buffer.from(random.bytes(random.pick([0, 3, 300]))),
    () => new PyGlobal(...random.pick(["builtins range", "torch float32", "my.module Outer.Inner"]).split(" ")),
    () => random.pick(made) ?? null,
  ];
  const containers = [
    () => new PyTuple(several(inner)),
    () => Object.assign(kept([]), several(inner)),
    () => fill(kept(new Map())),
    () => {
      const object = kept(
        new PyObject(
          random.pick(["call", "new"]),
          new PyGlobal("my", "Class"),
          several(() => 1),
        ),
      );
      if (random.chance(0.5)) object.state = inner();
      if (random.chance(0.3)) object.items = [inner()];
      if (random.chance(0.3)) object.entries = fill(new Map([["key", 1]]));
      return object;
    },
  ];
  return random.pick(depth > 0 && random.chance(0.7) ? containers : leaves)();
}

/** Text that differs wherever two values do: in type, in order, or in what is shared. */
function spell(value, seen = new Map()) {
  if (value === null || typeof value !== "object") return `${typeof value} ${JSON.stringify(String(value))}`;
  if (value instanceof PyFloat) return `float ${Object.is(value.value, -0) ? "-0" : value.value}`;
  if (value instanceof Uint8Array) return `bytes ${value.join()}`;
  if (value instanceof PyGlobal) return `global ${value.module} ${value.name}`;
  const list = (items) => items.map((item) => (item === undefined ? "-" : spell(item, seen))).join();
  if (value instanceof PyTuple) return `(${list(value.items)})`;
  if (seen.has(value)) return `#${seen.get(value)}`;
  seen.set(value, seen.size);
  if (Array.isArray(value)) return `[${list(value)}]`;
  if (value instanceof Map) return `{${list([...value].flat())}}`;
  return `${value.how}(${list([value.callable, tuple(...value.args), value.state, value.items, value.entries])})`;
}

test("random values come back as they were", () =>
  forSeeds(600, (random) => {
    const value = randomValue(random, 4);
    assert.equal(spell(unpickle(pickle(value))), spell(value));
  }));

/** One value, as CPython pickles it in protocols 2 to 5. */
const FROM_PYTHON = [
  "80027d7100285805000000c3a9edb28071015d710228473ff00000000000004780000000000000008a090000000000000000018a05ff" +
    "ffff7fff4e88654b0728635f636f646563730a656e636f64650a71035802000000c3bf710458060000006c6174696e31710586710652" +
    "7107635f5f6275696c74696e5f5f0a62797465730a710829527109635f5f6275696c74696e5f5f0a7365740a710a5d710b4b03618571" +
    "0c52710d635f5f6275696c74696e5f5f0a6279746561727261790a710e6803580100000061710f680586711052711185711252711374" +
    "711458010000007471155d711668164b01867117614b0130306817752e",
  "80037d7100285805000000c3a9edb28071015d710228473ff00000000000004780000000000000008a090000000000000000018a05ff" +
    "ffff7fff4e88654b07284301ff710343007104636275696c74696e730a7365740a71055d71064b0361857107527108636275696c7469" +
    "6e730a6279746561727261790a7109430161710a85710b52710c74710d580100000074710e5d710f680f4b01867110614b0130306810" +
    "752e",
  "8004957d000000000000007d94288c05c3a9edb280945d9428473ff00000000000004780000000000000008a09000000000000000001" +
    "8a05ffffff7fff4e88654b07284301ff944300948f94284b03908c086275696c74696e73948c09627974656172726179949394430161" +
    "948594529474948c0174945d94680e4b018694614b013030680f752e",
  "80059567000000000000007d94288c05c3a9edb280945d9428473ff00000000000004780000000000000008a09000000000000000001" +
    "8a05ffffff7fff4e88654b07284301ff944300948f94284b0390960100000000000000619474948c0174945d9468094b018694614b01" +
    "3030680a752e",
].map((hex) => Buffer.from(hex, "hex"));

test.each(FROM_PYTHON.map((bytes) => [bytes[1], bytes]))("reads protocol %d", (_, bytes) => {
  const builtin = (name, argument) => call(new PyGlobal("builtins", name), argument);
  const list = [];
  list.push(tuple(list, 1));
  const expected = new Map([
    ["é\udc80", [float(1), float(-0), 2n ** 64n, -(2 ** 31) - 1, null, true]],
    [7, tuple(Buffer.of(255), Buffer.of(), builtin("set", [3]), builtin("bytearray", Buffer.from("a")))],
    ["t", list[0]],
  ]);
  expect(spell(unpickle(bytes))).toBe(spell(expected));
  expect(spell(unpickle(pickle(unpickle(bytes))))).toBe(spell(expected));
});

test("a call is only recorded", () => {
  expect(unpickle(Buffer.from("\x80\x02cos\nsystem\nX\x04\0\0\0true\x85R.", "latin1"))).toMatchObject({
    type: "os.system",
    args: ["true"],
  });
});

test("every pickle that is cut short is refused", () => {
  for (const bytes of FROM_PYTHON)
    for (let length = 0; length < bytes.length; length++)
      assert.throws(() => unpickle(bytes.subarray(0, length)), RestitchError);
});

test("a garbled pickle is read or refused, and never crashes", () =>
  forSeeds(3000, (random) => {
    const bytes = Buffer.from(random.pick(FROM_PYTHON));
    for (let changes = random.int(1, 3); changes > 0; changes--)
      bytes[random.int(0, bytes.length - 1)] = random.chance(0.5) ? random.pick(bytes) : random.int(0, 255);
    try {
      pickle(unpickle(bytes));
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
    }
  }));

test("a value that is nested too deep to write is refused", () => {
  const deep = new Array(5000).fill(0).reduce((inner) => [inner], []);
  expect(() => pickle(deep)).toThrow(RestitchError);
});
