// safetensors has no checksums, so ours go in `__metadata__`, which loaders pass over:
//
//     "restitch.crc32" :"v1 <CRC-32 of the header> <CRC-32 of each tensor, in the order of their data>..."
//
// A tool that saves changed tensors often copies the metadata along, and the checksums are then stale. The space before
// the colon tells: it means nothing in JSON, and no JSON writer puts it back. Without it, the field is ignored.

import { crc32 } from "node:zlib";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";

export const CHECKSUMS_KEY = "restitch.crc32";

const OPENING = `"${CHECKSUMS_KEY}" :"v1`;
/** A space and eight hex digits. */
const WIDTH = 9;

function spell(crc: number): string {
  return ` ${crc.toString(16).padStart(8, "0")}`;
}

/** The field for `count` tensors, with room for `fillChecksums`. */
export function blankChecksums(count: number): string {
  return `${OPENING}${spell(0).repeat(count + 1)}"`;
}

/** The header's own CRC is of all its bytes but those that spell it. */
function headerCrc(header: Buffer, at: number): number {
  return crc32(header.subarray(at + WIDTH), crc32(header.subarray(0, at)));
}

/** Completes the blank field in `header`, which is the JSON and its padding. */
export function fillChecksums(header: Buffer, crcs: readonly number[]): void {
  const at = header.indexOf(OPENING) + OPENING.length;
  header.write(crcs.map(spell).join(""), at + WIDTH, "latin1");
  header.write(spell(headerCrc(header, at)), at, "latin1");
}

/** The tensors' CRCs, if the header is as we wrote it. With `check`, a header that has changed since is an error. */
export function readChecksums(header: Buffer, file: string, check: boolean): number[] | undefined {
  const opening = header.indexOf(`${OPENING} `);
  if (opening < 0) return undefined;
  const at = opening + OPENING.length;
  const words = header.toString("latin1", at + 1, header.indexOf('"', at)).split(" ");
  if (` ${words[0]}` === spell(headerCrc(header, at))) return words.slice(1).map((word) => Number.parseInt(word, 16));
  if (!check) return undefined;
  throw new RestitchError("damaged", "its header fails its checksum", {
    file,
    hint: `A name, a shape or a dtype changed after it was saved; if that was meant, pass ${option("check", false)}`,
  });
}
