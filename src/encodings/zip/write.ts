// Lays out an uncompressed zip before its content exists. Checksums follow the data, so no seek is needed.
import {
  CENTRAL_HEADER,
  DATA_DESCRIPTOR,
  END,
  LOCAL_HEADER,
  OVERFLOW,
  STORED,
  ZIP64_END,
  ZIP64_EXTRA,
  ZIP64_LOCATOR,
} from "./records.ts";

/** Content starts at a multiple of this, as memory-mapped tensors need. */
const ALIGNMENT = 64;
/** UTF-8 names, and a descriptor after the data. */
const FLAGS = 0x0808;
const VERSION = 45;
/** 1 January 1980, the earliest a zip can say, so that equal content gives equal files. */
const DATE = 0x21;
/** torch's id for the extra field that is only padding. */
const PADDING_EXTRA = 0x4246;

export interface ZipMember {
  readonly name: string;
  readonly size: number;
}

/** An archive is the first header, and then each member's content and what comes after that. */
export interface ZipLayout {
  readonly firstHeader: Buffer;
  /** A member's descriptor, and the next header or the directory. `crcOf` is asked only of members up to that one. */
  after(index: number, crcOf: (index: number) => number): Buffer;
}

const WIDTHS: Record<string, number> = { H: 2, I: 4, Q: 8 };

/** Little-endian integers, as Python's `struct.pack` writes them. */
function pack(format: string, ...values: number[]): Buffer {
  const bytes = Buffer.allocUnsafe(values.reduce((sum, _, index) => sum + WIDTHS[format[index]], 0));
  let at = 0;
  for (const [index, value] of values.entries()) {
    const width = WIDTHS[format[index]];
    at = width === 8 ? bytes.writeBigUInt64LE(BigInt(value), at) : bytes.writeUIntLE(value, at, width);
  }
  return bytes;
}

function zip64Extra(values: number[]): Buffer {
  if (values.length === 0) return Buffer.alloc(0);
  return pack(`HH${"Q".repeat(values.length)}`, ZIP64_EXTRA, 8 * values.length, ...values);
}

/** The fields that local and central headers share. The time is midnight, and the CRC is left for later. */
function commonFields(size: number, name: Buffer, extra: Buffer): Buffer {
  return pack("HHHHHIIIHH", VERSION, FLAGS, STORED, 0, DATE, 0, size, size, name.length, extra.length);
}

export function layOutZip(members: readonly ZipMember[]): ZipLayout {
  const descriptors = members.map(({ size }) =>
    pack(size >= OVERFLOW ? "IIQQ" : "IIII", DATA_DESCRIPTOR.signature, 0, size, size),
  );
  const headers: Buffer[] = [];
  const centralHeaders: Buffer[] = [];
  let at = 0;
  for (const [index, member] of members.entries()) {
    const name = Buffer.from(member.name);
    const huge = member.size >= OVERFLOW;
    // A ZIP64 field in the local header is what tells a reader that the descriptor is the wide kind.
    const localWide = zip64Extra(huge ? [0, 0] : []);
    const padding =
      (ALIGNMENT - ((at + LOCAL_HEADER.length + name.length + localWide.length + 4) % ALIGNMENT)) % ALIGNMENT;
    const extra = Buffer.concat([localWide, pack("HH", PADDING_EXTRA, padding), Buffer.alloc(padding, "Z")]);
    headers.push(Buffer.concat([pack("I", LOCAL_HEADER.signature), commonFields(0, name, extra), name, extra]));

    const wide = zip64Extra([member.size, member.size, at].filter((value) => value >= OVERFLOW));
    const common = commonFields(Math.min(member.size, OVERFLOW), name, wide);
    // No comment, the first disk, and no attributes.
    const place = pack("HHHII", 0, 0, 0, 0, Math.min(at, OVERFLOW));
    centralHeaders.push(Buffer.concat([pack("IH", CENTRAL_HEADER.signature, VERSION), common, place, name, wide]));
    at += headers[index].length + member.size + descriptors[index].length;
  }
  const length = centralHeaders.reduce((sum, header) => sum + header.length, 0);
  const directory = Buffer.concat([...centralHeaders, endRecords(members.length, at, length)]);
  const after: ZipLayout["after"] = (index, crcOf) => {
    const bytes = Buffer.concat([descriptors[index], headers[index + 1] ?? directory]);
    bytes.writeUInt32LE(crcOf(index), DATA_DESCRIPTOR.crcAt);
    if (index < members.length - 1) return bytes;
    for (let member = 0, cursor = descriptors[index].length; member <= index; cursor += centralHeaders[member++].length)
      bytes.writeUInt32LE(crcOf(member), cursor + CENTRAL_HEADER.crcAt);
    return bytes;
  };
  return { firstHeader: headers[0] ?? directory, after };
}

function endRecords(count: number, at: number, length: number): Buffer {
  const [shortCount, shortLength] = [Math.min(count, 0xffff), Math.min(length, OVERFLOW)];
  const end = pack("IIHHIIH", END.signature, 0, shortCount, shortCount, shortLength, Math.min(at, OVERFLOW), 0);
  if (count < 0xffff && at + length < OVERFLOW) return end;
  const wideHead = pack("IQHHQ", ZIP64_END.signature, ZIP64_END.length - 12, VERSION, VERSION, 0);
  const locator = pack("IIQI", ZIP64_LOCATOR.signature, 0, at + length, 1);
  return Buffer.concat([wideHead, pack("QQQQ", count, count, length, at), locator, end]);
}
