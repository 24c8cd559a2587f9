// Damages OCDBT inside its envelopes, and mends their checksums so that the damage is believed.
import path from "node:path";
import { decompress } from "fzstd";
import { crc32c } from "../../src/formats/orbax/crc32c.ts";
import { mutateBytes, mutateJson, positionsOf, splice, word } from "./mutate.ts";

const [MANIFEST, NODE] = ["0cdb3a2a", "0cdb20de"].map((hex) => Buffer.from(hex, "hex"));

const varint = (value) => (value < 128 ? [value] : [128 + (value % 128), ...varint(Math.floor(value / 128))]);

function bodyAt(bytes, at) {
  const body = bytes.subarray(at + 14, at + bytes.readUInt32LE(at + 4) - 4);
  return Buffer.from(bytes[at + 13] === 0 ? body : decompress(new Uint8Array(body)));
}

function envelope(magic, body) {
  const bytes = Buffer.concat([magic, word(body.length + 18), Buffer.alloc(6), body]);
  return Buffer.concat([bytes, word(crc32c(bytes))]);
}

function manifestOf(name, height, position, length) {
  const config = [...Buffer.alloc(16), 0, 0, 0, 0, 0];
  const files = [1, name.length, 0, ...Buffer.from(name)];
  return envelope(MANIFEST, Buffer.from([...config, ...files, 1, 1, height, 0, ...[position, length].flatMap(varint)]));
}

/** A leaf holds zarr's headers, which must keep their length. Their version makes the room. */
function mutateBody(body, random) {
  const headers = [...body.toString("latin1").matchAll(/(\{"chunk[ -~]*?),"zarr_format":\d\}/g)];
  if (headers.length === 0 || random.chance(0.4)) {
    const at = random.int(0, body.length - 1);
    const number = Buffer.from(varint(random.pick([0, 1, 2, 127, 2 ** 16, 2 ** 31, 2 ** 53, 2 ** 64])));
    return random.chance(0.5) ? splice(body, at, at + 1, number) : mutateBytes(body, random);
  }
  const { 0: whole, 1: rest, index } = random.pick(headers);
  const header = Buffer.alloc(whole.length, " ");
  mutateJson(Buffer.from(`${rest}}`), random).copy(header);
  return splice(body, index, index + whole.length, header);
}

/** The new content of each file that changes, if `file` is a manifest or has nodes. A damaged node becomes the root. */
export function mutateOcdbt(file, bytes, random) {
  if (bytes.indexOf(MANIFEST) === 0) return new Map([[file, envelope(MANIFEST, mutateBody(bodyAt(bytes, 0), random))]]);
  const nodes = positionsOf(bytes, NODE);
  if (nodes.length === 0) return undefined;
  const body = bodyAt(bytes, random.pick([nodes.at(-1), random.pick(nodes)]));
  const node = envelope(NODE, mutateBody(body, random));
  return new Map([
    [file, Buffer.concat([bytes, node])],
    [
      path.join(file, "../../manifest.ocdbt"),
      manifestOf(`d/${path.basename(file)}`, body[0], bytes.length, node.length),
    ],
  ]);
}
