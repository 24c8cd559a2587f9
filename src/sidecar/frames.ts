// Messages between the Python package and its sidecar. python/restitch_checkpoint/_frames.py is the other end.
//
// A frame is a count of parts, the length of each, and then the parts; counts and lengths are 64-bit little-endian.
// The first part is the message as JSON. What JSON lacks stands in it as an object with one key: `{"$bytes": PART}`,
// `{"$float": "NaN"}` or `{"$int": "DIGITS"}`.

const WORD = 8;

export function encodeFrame(message: object): Uint8Array[] {
  const parts: Uint8Array[] = [];
  const tagged = (value: unknown): unknown => (value instanceof Uint8Array ? { $bytes: parts.push(value) } : value);
  const json = JSON.stringify(message, (_, value) => {
    if (typeof value === "bigint") return { $int: String(value) };
    if (typeof value === "number") return Number.isFinite(value) ? value : { $float: String(value) };
    if (typeof value !== "object" || value === null) return value;
    // Bytes are taken out a level early, or a Buffer's `toJSON` would first make a list of them.
    if (Array.isArray(value)) return value.map(tagged);
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, tagged(item)]));
  });
  parts.unshift(Buffer.from(json));
  const lengths = BigUint64Array.from([parts.length, ...parts.map(({ length }) => length)], BigInt);
  return [new Uint8Array(lengths.buffer), ...parts];
}

function decode(parts: readonly Buffer[]): unknown {
  return JSON.parse(String(parts[0]), (_, value) => {
    if (value?.$bytes !== undefined) return parts[value.$bytes];
    if (value?.$int !== undefined) return BigInt(value.$int);
    return value?.$float === undefined ? value : Number(value.$float);
  });
}

/** The messages of a stream, until it ends. One that is cut short is dropped. */
export async function* readFrames(input: AsyncIterable<Buffer>): AsyncGenerator<unknown> {
  const chunks = input[Symbol.asyncIterator]();
  let unread: Buffer = Buffer.alloc(0);
  const take = async (length: number): Promise<Buffer | undefined> => {
    const bytes = Buffer.alloc(length);
    for (let filled = 0; filled < length; ) {
      if (unread.length === 0) {
        const { done, value } = await chunks.next();
        if (done) return undefined;
        unread = value;
      }
      const copied = unread.copy(bytes, filled);
      unread = unread.subarray(copied);
      filled += copied;
    }
    return bytes;
  };
  for (;;) {
    const count = await take(WORD);
    const lengths = count && (await take(Number(count.readBigUInt64LE()) * WORD));
    if (!lengths) return;
    const parts: Buffer[] = [];
    for (let at = 0; at < lengths.length; at += WORD) {
      const part = await take(Number(lengths.readBigUInt64LE(at)));
      if (!part) return;
      parts.push(part);
    }
    yield decode(parts);
  }
}
