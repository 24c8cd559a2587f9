// Damages a file where its structure is, since a change to tensor data exercises no parser.
import { crc32 } from "node:zlib";
import { instructionEnd, Op, survey } from "../../src/encodings/pickle/opcodes.ts";
import { plainZip, unzip } from "../support/zip.ts";

const latin1 = (text) => Buffer.from(text, "latin1");
export const word = (value) => Buffer.from(Uint32Array.of(value).buffer);
export const splice = (bytes, start, end, part) => Buffer.concat([bytes.subarray(0, start), part, bytes.subarray(end)]);

const WORDS = [0, 1, 2, 3, 7, 255, 2 ** 16, 2 ** 24, 2 ** 31 - 1, 2 ** 31, 2 ** 32 - 1];
const NAMES = ["", "__proto__", "constructor", "toString", "../outside", "/outside", "a.b", "0", "\0"];
const PICKLED_VALUES = [
  ..."N ] } ) \x88 \x8f C\x01x G\x7f\xf8\0\0\0\0\0\0 G\x3f\xf8\0\0\0\0\0\0 ]2a N\x85 }NNs".split(" ").map(latin1),
  ...[0, 1, 2, 3, 5, 255].map((value) => Buffer.of(Op.BININT1, value)),
  ...WORDS.slice(6).map((value) => Buffer.concat([Buffer.of(Op.BININT), word(value)])),
  ...[6, 9].map((length) => Buffer.concat([Buffer.of(Op.LONG1, length), Buffer.alloc(length, 0x7f)])),
  ...NAMES.map((name) => Buffer.concat([Buffer.of(Op.SHORT_BINUNICODE, name.length), latin1(name)])),
];
const JSON_VALUES = [
  ...'null true [] {} [[]] [null] -1 0.5 1e400 NaN 9007199254740993 {"toString":1} {"__proto__":{"x":1}}'.split(" "),
  ...[...WORDS, ...NAMES].map((value) => JSON.stringify(value)),
];
/** Instructions that push one value and pop none. */
const PUSHES = new Set([...latin1("KMJGNXchj)]}\x88\x89\x8a\x8c")]);

export function positionsOf(bytes, text) {
  const found = [];
  for (let at = bytes.indexOf(text, 0, "latin1"); at >= 0; at = bytes.indexOf(text, at + 1, "latin1")) found.push(at);
  return found;
}

export function mutateBytes(bytes, random) {
  const near = random.pick([0, 0, Math.max(0, bytes.length - 100), ...positionsOf(bytes, "PK").slice(-12)]);
  const at = Math.min(bytes.length, near + random.int(0, random.pick([12, 60, 2000])));
  return random.pick([
    () => splice(bytes, at, at + 1, Buffer.of(bytes[at] ^ (1 << random.int(0, 7)))),
    () => splice(bytes, at, at + 4, word(random.pick(WORDS))),
    () => splice(bytes, at, at + 8, Buffer.alloc(8, random.pick([0, 0xff]))),
    () => splice(bytes, at, at + random.int(0, 8), random.bytes(random.int(0, 8))),
    () => bytes.subarray(0, at),
  ])();
}

/** Mostly puts one value for another, which leaves a pickle that parses and means something else. */
function mutatePickle(bytes, random, keepLength = false) {
  const instructions = [];
  for (let at = 0; bytes[at] !== Op.STOP; at += instructions.at(-1).length)
    instructions.push(bytes.subarray(at, instructionEnd(bytes, at)));
  const values = instructions.filter(([opcode]) => PUSHES.has(opcode));
  const isWild = random.chance(0.15);
  const victim = random.pick(isWild ? instructions : values);
  const fits = ({ length }) => !keepLength || length === victim.length || length < victim.length - 1;
  const pool = isWild ? instructions : random.chance(0.3) ? values : PICKLED_VALUES;
  const part = random.pick([victim, ...pool.filter(fits)]);
  const room = keepLength ? victim.length - part.length : 0;
  const padding = latin1(room % 2 ? `K\x000${"N0".repeat((room - 3) / 2)}` : "N0".repeat(room / 2));
  const start = victim.byteOffset - bytes.byteOffset;
  return splice(bytes, start, start + victim.length, Buffer.concat([part, padding]));
}

export function mutateJson(bytes, random) {
  const text = bytes.toString("latin1");
  const tokens = [...text.matchAll(/"(?:[^"\\]|\\.)*"|[\w.+-]+/g), ...text.matchAll(/\[[^[\]]*\]|\{[^{}]*\}/g)];
  const { 0: token, index } = random.pick(tokens);
  const isKey = text[index + token.length] === ":";
  const part = isKey ? JSON.stringify(random.pick(NAMES)) : random.pick([...JSON_VALUES, random.pick(tokens)[0]]);
  return splice(bytes, index, index + token.length, latin1(part));
}

/** Changes the pickle of one archive among several, in place, and mends its checksum so that it is believed. */
function mutateItem(bytes, random, nameAt) {
  const start = nameAt + "data.pkl".length + bytes.readUInt16LE(bytes.lastIndexOf("PK\x03\x04", nameAt) + 28);
  const before = bytes.subarray(start, survey(bytes, start).end);
  const after = mutatePickle(before, random, true);
  const result = splice(bytes, start, start + before.length, after);
  for (const at of positionsOf(result, word(crc32(before)))) result.set(word(crc32(after)), at);
  return result;
}

async function mutateArchive(bytes, random) {
  const members = await unzip(bytes);
  const name = [...members.keys()].find((each) => each.endsWith("data.pkl"));
  return plainZip(members.set(name, mutatePickle(members.get(name), random)), { deflate: random.chance(0.1) });
}

/** Changes a field of one header, or the records of a pax header, and mends the checksum. */
function mutateTar(bytes, random) {
  const start = random.pick(positionsOf(bytes, "ustar")) - 257;
  const result = Buffer.from(bytes);
  const put = (at, length, text) => result.fill(0, start + at, start + at + length).write(text, start + at, "latin1");
  random.pick([
    () => put(random.pick([0, 345]), 100, random.pick([...NAMES, "model_weights", "model_weights.ckpt"])),
    () => put(124, 12, random.pick([...WORDS.map((value) => value.toString(8)), "-1", "x", "\xff".repeat(12)])),
    () => put(156, 1, random.pick([..."0125gxLK\0"])),
    () => put(512, 40, `30 ${random.pick(["path", "size"])}=${random.pick([...NAMES, ...JSON_VALUES])}\n`),
  ])();
  const header = result.subarray(start, start + 512).fill(" ", 148, 156);
  header.write(`${header.reduce((sum, byte) => sum + byte, 0).toString(8)}\0`, 148);
  return result;
}

/** Any byte is a tag, and those from 0xc0 to 0xdf are followed by a length or a number. */
function mutateMsgpack(bytes, random) {
  const at = random.int(0, bytes.length - 1);
  const tag = Buffer.of(random.pick([random.int(0, 255), random.int(0xc0, 0xdf)]));
  return splice(bytes, at, at + 1, random.chance(0.5) ? tag : Buffer.concat([tag, word(random.pick(WORDS)).reverse()]));
}

/** A damaged copy of a sound file. */
export async function mutate(name, bytes, random) {
  if (random.chance(0.25)) return mutateBytes(bytes, random);
  if (name.endsWith(".json") || name.endsWith("_METADATA")) return mutateJson(bytes, random);
  if (name.endsWith(".nemo")) return mutateTar(bytes, random);
  if (name.endsWith("/checkpoint")) return mutateMsgpack(bytes, random);
  if (bytes[8] === 0x7b && bytes.readUInt32LE(4) === 0) {
    const end = 8 + bytes.readUInt32LE(0);
    const header = mutateJson(bytes.subarray(8, end), random);
    return splice(bytes, 0, end, Buffer.concat([word(header.length), word(0), header]));
  }
  if (bytes[0] === Op.PROTO) return mutatePickle(bytes, random);
  const pickles = positionsOf(bytes, "data.pklFB");
  if (pickles.length === 0) return mutateBytes(bytes, random);
  return name.endsWith(".distcp") ? mutateItem(bytes, random, random.pick(pickles)) : mutateArchive(bytes, random);
}
