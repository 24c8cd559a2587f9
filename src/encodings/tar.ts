// The files of an uncompressed tar archive, in the ustar, pax and GNU forms.
import { RestitchError } from "../errors.ts";
import { countObjects, overLimit } from "../limits.ts";
import { cutShort, readRange } from "../storage/bytes.ts";
import type { ByteSource } from "../tensor/source.ts";

const BLOCK = 512;
const MAX_EXTENDED_HEADER_BYTES = 2 ** 16;
const CHECKSUM = { at: 148, length: 8 };

export interface TarMember {
  readonly position: number;
  readonly size: number;
}

/** Its regular files, by their paths. */
export async function readTarMembers(archive: ByteSource): Promise<Map<string, TarMember>> {
  const members = new Map<string, TarMember>();
  /** What earlier headers said of the next member. */
  let extended: { path?: string; size?: string } = {};
  for (let at = 0; at < archive.size; ) {
    const header = await readRange(archive, at, BLOCK);
    if (header.every((byte) => byte === 0)) break;
    const [type, position] = [text(header, 156, 1), at + BLOCK];
    const size = Number(extended.size ?? numberAt(header, 124, 12));
    if (!hasItsChecksum(header) || !Number.isSafeInteger(size) || size < 0)
      throw new RestitchError("damaged", `no tar header begins at byte ${at}`);
    if (position + size > archive.size) throw cutShort(archive.name, position + size, archive.size);
    at = position + Math.ceil(size / BLOCK) * BLOCK;
    countObjects();

    if (type === "x" || type === "L") {
      if (size > MAX_EXTENDED_HEADER_BYTES) throw overLimit(`a tar header is over ${MAX_EXTENDED_HEADER_BYTES} bytes`);
      const content = text(await readRange(archive, position, size), 0, size);
      const records = Array.from(content.matchAll(/^\d+ (path|size)=(.*)$/gm), ([, key, value]) => [key, value]);
      extended = type === "L" ? { path: content } : Object.fromEntries(records);
      continue;
    }
    const prefix = text(header, 257, 6) === "ustar" ? text(header, 345, 155) : "";
    const path = extended.path ?? [prefix, text(header, 0, 100)].filter(Boolean).join("/");
    if (type === "0" || type === "") members.set(path.replace(/^(\.\/)+/, ""), { position, size });
    extended = {};
  }
  return members;
}

function text(bytes: Buffer, at: number, length: number): string {
  return bytes.toString("utf8", at, at + length).split("\0")[0];
}

/** Octal, or big-endian binary from 8 GiB on. */
function numberAt(header: Buffer, at: number, length: number): number {
  if (header[at] & 0x80) return Number(header.readBigUInt64BE(at + length - 8));
  return Number.parseInt(text(header, at, length), 8);
}

function hasItsChecksum(header: Buffer): boolean {
  const blanked = Buffer.from(header).fill(" ", CHECKSUM.at, CHECKSUM.at + CHECKSUM.length);
  return blanked.reduce((sum, byte) => sum + byte, 0) === numberAt(header, CHECKSUM.at, CHECKSUM.length);
}
