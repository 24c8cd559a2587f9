// Reads a pickle of any size in little memory, by leaving its payloads where they lie.
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { MAX_PICKLE_BYTES } from "../../limits.ts";
import { cutShort, readRange } from "../../storage/bytes.ts";
import { whileOpen } from "../../storage/open-file.ts";
import type { ByteRange, ByteSource } from "../../tensor/source.ts";
import { ARGUMENT_WIDTHS, instructionEnd, LENGTH_WIDTHS, Op } from "./opcodes.ts";
import { unpickle } from "./read.ts";
import { PyPersistentId, type PyValue, reachableFrom } from "./values.ts";

const WINDOW_BYTES = 2 ** 14;
/** Names and keys are shorter, and are needed to read the pickle at all. */
const LONG_TEXT_BYTES = 1024;
const BYTES: readonly number[] = [Op.SHORT_BINBYTES, Op.BINBYTES, Op.BINBYTES8, Op.BYTEARRAY8];
const TEXT: readonly number[] = [Op.BINUNICODE, Op.BINUNICODE8, Op.BINSTRING];

/** Stands for a byte string, or a long text, that is still in the file. */
export class Payload extends PyPersistentId {
  readonly range: ByteRange;
  /** Where its instruction begins. */
  readonly start: number;

  constructor(start: number, range: ByteRange) {
    super(start);
    this.start = start;
    this.range = range;
  }
}

/**
 * Reads the pickle that fills `bytes`. `interpret` gets its value with a `Payload` for each payload, and replaces those
 * that it can use in place. If it leaves any, they are fetched and it is called once more.
 */
export async function unpickleInPlace(bytes: ByteSource, interpret: (value: PyValue) => PyValue): Promise<PyValue> {
  const parts = await whileOpen(bytes, (file) => outline(bytes, file));
  const read = (): PyValue => {
    const pickled = Buffer.concat(parts.map((part, index) => (part instanceof Payload ? referenceTo(index) : part)));
    const persistent = (id: PyValue): Payload => {
      const part = parts[id as number];
      if (part instanceof Payload) return part;
      throw new RestitchError("unsupported", "the pickle refers to data outside itself");
    };
    return interpret(unpickle(pickled, { persistent }));
  };
  const value = read();
  const unused = new Set([...reachableFrom(value)].filter((each) => each instanceof Payload));
  if (unused.size === 0) return value;

  assertHoldable([...unused].reduce((sum, { range }) => sum + range.length, 0));
  await mapConcurrently(parts, async (part, index) => {
    if (!(part instanceof Payload) || !unused.has(part)) return;
    parts[index] = await readRange(bytes, part.start, part.range.position + part.range.length - part.start);
  });
  return read();
}

/** The pickle as runs of instructions, and the payloads between them. `file` is the same bytes, kept open. */
async function outline(bytes: ByteSource, file: ByteSource): Promise<(Buffer | Payload)[]> {
  const parts: (Buffer | Payload)[] = [];
  const windowBytes = Math.max(WINDOW_BYTES, bytes.cheapGap ?? 0);
  let held = 0;
  for (let base = 0; ; ) {
    const window = await readRange(file, base, Math.min(windowBytes, bytes.size - base));
    let [kept, at] = [0, 0];
    const keep = (): void => {
      if (at <= kept) return;
      held += at - kept;
      assertHoldable(held);
      parts.push(Buffer.from(window.subarray(kept, at)));
    };
    while (at < window.length) {
      const opcode = window[at];
      if (ARGUMENT_WIDTHS[opcode] < 0)
        throw new RestitchError("damaged", `byte ${base + at} of the pickle is no opcode of protocols 2 to 5`);
      const content = at + 1 + LENGTH_WIDTHS[opcode];
      if (content > window.length) break;
      const end = instructionEnd(window, at);
      if (base + end > bytes.size) throw cutShort(bytes.name, base + end, bytes.size);
      if (BYTES.includes(opcode) || (end - content >= LONG_TEXT_BYTES && TEXT.includes(opcode))) {
        keep();
        parts.push(new Payload(base + at, { bytes, position: base + content, length: end - content }));
        kept = end;
      } else if (!(end <= window.length)) break;
      at = end;
      if (opcode !== Op.STOP) continue;
      keep();
      if (base + at === bytes.size) return parts;
      throw new RestitchError("damaged", `${bytes.size - base - at} bytes follow the end of the pickle`);
    }
    keep();
    if (at === 0 && window.length < windowBytes) throw cutShort(bytes.name, bytes.size + 1, bytes.size);
    if (at === 0) throw new RestitchError("damaged", `the instruction at byte ${base} of the pickle is too long`);
    base += at;
  }
}

function referenceTo(index: number): Buffer {
  const instructions = Buffer.of(Op.BININT, 0, 0, 0, 0, Op.BINPERSID);
  instructions.writeInt32LE(index, 1);
  return instructions;
}

function assertHoldable(length: number): void {
  if (length > MAX_PICKLE_BYTES)
    throw new RestitchError("unsupported", `the pickle holds over ${MAX_PICKLE_BYTES} bytes that are not tensors`);
}
