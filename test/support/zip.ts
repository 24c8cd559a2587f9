// Zip archives without the product: read by yauzl, and written as a plain archiver would.
import { buffer } from "node:stream/consumers";
import { promisify } from "node:util";
import { crc32, deflateRawSync } from "node:zlib";
import yauzl from "yauzl";

/** yauzl's entries for a path or for bytes, each with a `read` for its content. */
export async function listZip(archive) {
  const zip = await promisify(typeof archive === "string" ? yauzl.open : yauzl.fromBuffer)(archive, {
    autoClose: false,
  });
  const entries = [];
  const read = async (entry) => buffer(await promisify(zip.openReadStream).call(zip, entry));
  zip.on("entry", (entry) => entries.push(Object.assign(entry, { read: () => read(entry) })));
  await new Promise((resolve, reject) => zip.on("end", resolve).on("error", reject));
  return { entries, close: () => zip.close() };
}

export async function unzip(bytes) {
  const { entries } = await listZip(bytes);
  return new Map(await Promise.all(entries.map(async (entry) => [entry.fileName, await entry.read()])));
}

const words = (...values) => Buffer.from(Uint32Array.from(values).buffer);
const halves = (...values) => Buffer.from(Uint16Array.from(values).buffer);

/** No alignment and no descriptors; the sizes are in the local headers. */
export function plainZip(members, { deflate = false, comment = "" } = {}) {
  const [body, directory] = [[], []];
  let at = 0;
  for (const [text, content] of members) {
    const [name, stored] = [Buffer.from(text), deflate ? deflateRawSync(content) : content];
    const sizes = words(crc32(content), stored.length, content.length);
    const common = [halves(20, 0x800, deflate ? 8 : 0, 0, 33), sizes, halves(name.length, 0)];
    body.push(words(0x04034b50), ...common, name, stored);
    directory.push(words(0x02014b50), halves(20), ...common, halves(0, 0, 0), words(0, at), name);
    at += 30 + name.length + stored.length;
  }
  const listing = Buffer.concat(directory);
  const end = [words(0x06054b50, 0), halves(members.size, members.size), words(listing.length, at)];
  return Buffer.concat([...body, listing, ...end, halves(comment.length), Buffer.from(comment)]);
}
