import { RestitchError } from "../../errors.ts";

/** The opcodes of protocols 2 to 5, under the names that Python's `pickletools` gives them. */
export const Op = {
  MARK: 0x28,
  EMPTY_TUPLE: 0x29,
  STOP: 0x2e,
  POP: 0x30,
  POP_MARK: 0x31,
  DUP: 0x32,
  BINBYTES: 0x42,
  SHORT_BINBYTES: 0x43,
  BINFLOAT: 0x47,
  BININT: 0x4a,
  BININT1: 0x4b,
  BININT2: 0x4d,
  NONE: 0x4e,
  BINPERSID: 0x51,
  REDUCE: 0x52,
  BINSTRING: 0x54,
  SHORT_BINSTRING: 0x55,
  BINUNICODE: 0x58,
  EMPTY_LIST: 0x5d,
  APPEND: 0x61,
  BUILD: 0x62,
  GLOBAL: 0x63,
  APPENDS: 0x65,
  BINGET: 0x68,
  LONG_BINGET: 0x6a,
  BINPUT: 0x71,
  LONG_BINPUT: 0x72,
  SETITEM: 0x73,
  TUPLE: 0x74,
  SETITEMS: 0x75,
  EMPTY_DICT: 0x7d,
  PROTO: 0x80,
  NEWOBJ: 0x81,
  TUPLE1: 0x85,
  TUPLE2: 0x86,
  TUPLE3: 0x87,
  NEWTRUE: 0x88,
  NEWFALSE: 0x89,
  LONG1: 0x8a,
  LONG4: 0x8b,
  SHORT_BINUNICODE: 0x8c,
  BINUNICODE8: 0x8d,
  BINBYTES8: 0x8e,
  EMPTY_SET: 0x8f,
  ADDITEMS: 0x90,
  FROZENSET: 0x91,
  NEWOBJ_EX: 0x92,
  STACK_GLOBAL: 0x93,
  MEMOIZE: 0x94,
  FRAME: 0x95,
  BYTEARRAY8: 0x96,
} as const;

function widths(groups: Record<number, number[]>, otherwise: number): Int8Array {
  const table = new Int8Array(256).fill(otherwise);
  for (const [width, opcodes] of Object.entries(groups)) for (const opcode of opcodes) table[opcode] = Number(width);
  return table;
}

/** For an opcode followed by a length and that many bytes, the width of the length; otherwise 0. */
export const LENGTH_WIDTHS = widths(
  {
    1: [Op.SHORT_BINBYTES, Op.SHORT_BINSTRING, Op.SHORT_BINUNICODE, Op.LONG1],
    4: [Op.BINBYTES, Op.BINSTRING, Op.BINUNICODE, Op.LONG4],
    8: [Op.BINBYTES8, Op.BINUNICODE8, Op.BYTEARRAY8],
  },
  0,
);

/** The width of an opcode's fixed argument, or -1 for a byte that is no opcode. */
export const ARGUMENT_WIDTHS = widths(
  {
    0: Object.values(Op),
    1: [Op.PROTO, Op.BININT1, Op.BINGET, Op.BINPUT],
    2: [Op.BININT2],
    4: [Op.BININT, Op.LONG_BINGET, Op.LONG_BINPUT],
    8: [Op.BINFLOAT, Op.FRAME],
  },
  -1,
);

/** The whole length of an instruction whose length never varies; otherwise 0. */
export const FIXED_LENGTHS = ARGUMENT_WIDTHS.map((width, opcode) =>
  LENGTH_WIDTHS[opcode] > 0 || opcode === Op.GLOBAL ? 0 : width + 1,
);

export function readUnsigned(bytes: Uint8Array, at: number, width: number): number {
  if (width === 1) return bytes[at];
  const low = (bytes[at] | (bytes[at + 1] << 8) | (bytes[at + 2] << 16) | (bytes[at + 3] << 24)) >>> 0;
  return width === 4 ? low : low + readUnsigned(bytes, at + 4, 4) * 2 ** 32;
}

/** Where the instruction at `at` ends. That is past the end of `bytes`, or NaN, if they stop inside it. */
export function instructionEnd(bytes: Uint8Array, at: number): number {
  const opcode = bytes[at];
  const lengthWidth = LENGTH_WIDTHS[opcode];
  if (lengthWidth > 0) return at + 1 + lengthWidth + readUnsigned(bytes, at + 1, lengthWidth);
  if (opcode === Op.GLOBAL) {
    const first = bytes.indexOf(0x0a, at);
    return (first < 0 ? 0 : bytes.indexOf(0x0a, first + 1) + 1) || Number.NaN;
  }
  if (ARGUMENT_WIDTHS[opcode] >= 0) return at + 1 + ARGUMENT_WIDTHS[opcode];
  throw new RestitchError(
    "damaged",
    `byte ${at} of the pickle, 0x${opcode.toString(16)}, is no opcode of protocols 2 to 5`,
  );
}

export interface Survey {
  /** Just past the STOP. */
  readonly end: number;
  /** A flag for each memo slot that is ever fetched. */
  readonly fetched: Uint8Array;
}

/** Walks the pickle at `start` without building anything. Gives `undefined` if `bytes` end before it does. */
export function survey(bytes: Uint8Array, start = 0): Survey | undefined {
  let fetched = new Uint8Array(256);
  const { length } = bytes;
  const { STOP, BINGET, LONG_BINGET } = Op;
  for (let at = start, next = 0; at < length; at = next) {
    const opcode = bytes[at];
    next = FIXED_LENGTHS[opcode] > 0 ? at + FIXED_LENGTHS[opcode] : instructionEnd(bytes, at);
    if (opcode === STOP) return { end: next, fetched };
    if (opcode !== BINGET && opcode !== LONG_BINGET) continue;
    const slot = readUnsigned(bytes, at + 1, next - at - 1);
    // Each slot took an instruction to fill, so a higher number is damage, which the fetch itself will report.
    if (slot >= fetched.length && slot < at) {
      const grown = new Uint8Array(2 * slot);
      grown.set(fetched);
      fetched = grown;
    }
    fetched[slot] = 1;
  }
  return undefined;
}
