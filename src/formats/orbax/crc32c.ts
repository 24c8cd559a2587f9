// Castagnoli's CRC, which guards OCDBT's nodes and zarr 3's shard indexes. zlib's has another polynomial.

const TABLE = Uint32Array.from({ length: 256 }, (_, byte) => {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? 0x82f63b78 ^ (crc >>> 1) : crc >>> 1;
  return crc;
});

export function crc32c(bytes: Uint8Array): number {
  let crc = -1;
  for (let at = 0; at < bytes.length; at++) crc = TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}

/** Whether the last four bytes are the CRC-32C of the rest. */
export function endsInItsCrc(bytes: Buffer): boolean {
  return crc32c(bytes.subarray(0, -4)) === bytes.readUInt32LE(bytes.length - 4);
}
