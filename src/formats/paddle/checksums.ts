// A Paddle file has no checksums, so ours go at the end of its pickle, in a string that is pushed and popped again.
// No loader sees it, and so no tool can copy it to a file with other values. It reads:
//
//     restitch.crc32 v1 <position>+<length>=<CRC-32>... <CRC-32 of the rest of the pickle> <length of the string>
import { crc32 } from "node:zlib";
import { mapConcurrently } from "../../concurrency.ts";
import { Op } from "../../encodings/pickle/opcodes.ts";
import type { LateBytes, Segment, Slot } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { readRange } from "../../storage/bytes.ts";
import { whileOpen } from "../../storage/open-file.ts";
import type { ByteSource } from "../../tensor/source.ts";

const OPENING = "restitch.crc32 v1";
/** The string's opcode and length. */
const HEAD_BYTES = 5;
const ENDING = Buffer.of(Op.POP, Op.STOP);
const HEX_DIGITS = 8;

function hex(value: number): string {
  return value.toString(16).padStart(HEX_DIGITS, "0");
}

/** A pickle's parts, which end in bytes, with a checksum of each slot. */
export function withChecksums(parts: readonly (Buffer | Slot)[]): Segment[] {
  const slots: [string, Slot][] = [];
  let [position, restCrc] = [0, 0];
  const segments = parts.map((part, index): Segment => {
    if ("tensor" in part) {
      const slot = { ...part, checksum: true };
      slots.push([`${position}+${slot.tensor.byteLength}`, slot]);
      position += slot.tensor.byteLength;
      return slot;
    }
    const bytes = index === parts.length - 1 ? part.subarray(0, -1) : part;
    if (bytes.length > 0) restCrc = crc32(bytes, restCrc);
    position += bytes.length;
    return bytes;
  });
  const render: LateBytes["render"] = (crcOf) => {
    const words = [OPENING, ...slots.map(([range, slot]) => `${range}=${hex(crcOf(slot))}`), hex(restCrc), ""].join(
      " ",
    );
    const head = Buffer.alloc(HEAD_BYTES, Op.BINUNICODE);
    head.writeUInt32LE(words.length + HEX_DIGITS, 1);
    return Buffer.concat([head, Buffer.from(words + hex(words.length + HEX_DIGITS)), ENDING]);
  };
  return [...segments, { length: render(() => 0).length, needs: "earlier", render }];
}

/** Each tensor's CRC by the position of its bytes, if the file has them. It checks the bytes between the tensors. */
export async function readChecksums(bytes: ByteSource): Promise<Map<number, number> | undefined> {
  const tailBytes = Math.min(bytes.size, HEX_DIGITS + ENDING.length);
  const tail = await readRange(bytes, bytes.size - tailBytes, tailBytes);
  const length = Number.parseInt(tail.toString("latin1", 0, HEX_DIGITS), 16);
  const start = bytes.size - ENDING.length - length;
  if (!(start > HEAD_BYTES && length > OPENING.length)) return undefined;
  const text = (await readRange(bytes, start, length)).toString("latin1");
  if (!text.startsWith(`${OPENING} `)) return undefined;

  const damage = new RestitchError("damaged", "its names, shapes and objects fail their checksum", {
    file: bytes.name,
    hint: "The file changed after it was saved; use another copy",
  });
  const crcs = new Map<number, number>();
  const edges = [0];
  for (const [, position, size, crc] of text.matchAll(/ (\d+)\+(\d+)=([0-9a-f]{8})/g)) {
    crcs.set(Number(position), Number.parseInt(crc, 16));
    edges.push(Number(position), Number(position) + Number(size));
  }
  edges.push(start - HEAD_BYTES);
  if (!tail.subarray(HEX_DIGITS).equals(ENDING) || edges.some((edge, index) => edge < edges[index - 1])) throw damage;
  const gaps = edges.flatMap((edge, index) =>
    index % 2 === 0 && edges[index + 1] > edge ? [[edge, edges[index + 1]]] : [],
  );
  const rest = await whileOpen(bytes, (held) =>
    mapConcurrently(gaps, ([from, to]) => readRange(held, from, to - from)),
  );
  if (hex(rest.reduce((crc, part) => crc32(part, crc), 0)) !== text.split(" ").at(-2)) throw damage;
  return crcs;
}
