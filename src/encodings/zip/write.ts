// Lays out an uncompressed zip before its content exists. Checksums follow the data, so no seek is needed.
import {
  CENTRAL_HEADER,
  DATA_DESCRIPTOR,
  END,
  LOCAL_HEADER,
  OVERFLOW,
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

/** An archive is each member's header, content and descriptor, and then the directory. */
export interface ZipLayout {
  readonly headers: readonly Buffer[];
  descriptor(index: number, crc: number): Buffer;
  directory(crcs: readonly number[]): Buffer;
}

type Field = readonly [width: 2 | 4 | 8, value: number] | Buffer;

function pack(...fields: Field[]): Buffer {
  const bytes = Buffer.allocUnsafe(
    fields.reduce((sum, field) => sum + (Buffer.isBuffer(field) ? field.length : field[0]), 0),
  );
  let at = 0;
  for (const field of fields) {
    if (Buffer.isBuffer(field)) at += field.copy(bytes, at);
    else if (field[0] === 8) at = bytes.writeBigUInt64LE(BigInt(field[1]), at);
    else at = bytes.writeUIntLE(field[1], at, field[0]);
  }
  return bytes;
}

function zip64Extra(values: number[]): Buffer {
  if (values.length === 0) return Buffer.alloc(0);
  return pack([2, ZIP64_EXTRA], [2, 8 * values.length], ...values.map((value): Field => [8, value]));
}

/** The fields that local and central headers share. */
function commonFields(crc: number, size: number, name: Buffer, extraLength: number): Field[] {
  return [
    [2, VERSION],
    [2, FLAGS],
    [2, 0],
    [2, 0],
    [2, DATE],
    [4, crc],
    [4, size],
    [4, size],
    [2, name.length],
    [2, extraLength],
  ];
}

export function layOutZip(members: readonly ZipMember[]): ZipLayout {
  const descriptor = (index: number, crc: number): Buffer => {
    const { size } = members[index];
    const width = size >= OVERFLOW ? 8 : 4;
    return pack([4, DATA_DESCRIPTOR.signature], [4, crc], [width, size], [width, size]);
  };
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
    const extra = pack(localWide, [2, PADDING_EXTRA], [2, padding], Buffer.alloc(padding, "Z"));
    headers.push(pack([4, LOCAL_HEADER.signature], ...commonFields(0, 0, name, extra.length), name, extra));

    const wide = zip64Extra([member.size, member.size, at].filter((value) => value >= OVERFLOW));
    const common = commonFields(0, Math.min(member.size, OVERFLOW), name, wide.length);
    const place: Field[] = [
      [2, 0],
      [2, 0],
      [2, 0],
      [4, 0],
      [4, Math.min(at, OVERFLOW)],
    ];
    centralHeaders.push(pack([4, CENTRAL_HEADER.signature], [2, VERSION], ...common, ...place, name, wide));
    at += headers[index].length + member.size + descriptor(index, 0).length;
  }
  const length = centralHeaders.reduce((sum, header) => sum + header.length, 0);
  const template = Buffer.concat([...centralHeaders, endRecords(members.length, at, length)]);
  const directory = (crcs: readonly number[]): Buffer => {
    const bytes = Buffer.from(template);
    let cursor = 0;
    for (const [index, header] of centralHeaders.entries()) {
      bytes.writeUInt32LE(crcs[index], cursor + CENTRAL_HEADER.crcAt);
      cursor += header.length;
    }
    return bytes;
  };
  return { headers, descriptor, directory };
}

function endRecords(count: number, at: number, length: number): Buffer {
  const shortCount: Field = [2, Math.min(count, 0xffff)];
  const end = pack(
    [4, END.signature],
    [4, 0],
    shortCount,
    shortCount,
    [4, Math.min(length, OVERFLOW)],
    [4, Math.min(at, OVERFLOW)],
    [2, 0],
  );
  if (count < 0xffff && at + length < OVERFLOW) return end;
  const versions: Field[] = [
    [2, VERSION],
    [2, VERSION],
  ];
  const counts: Field[] = [
    [8, count],
    [8, count],
  ];
  const wideEnd = pack(
    [4, ZIP64_END.signature],
    [8, ZIP64_END.length - 12],
    ...versions,
    [8, 0],
    ...counts,
    [8, length],
    [8, at],
  );
  return pack(wideEnd, [4, ZIP64_LOCATOR.signature], [4, 0], [8, at + length], [4, 1], end);
}
