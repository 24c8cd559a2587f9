// The fixed parts of the zip format.

export const LOCAL_HEADER = { signature: 0x04034b50, length: 30 };
export const DATA_DESCRIPTOR = { signature: 0x08074b50, crcAt: 4 };
export const CENTRAL_HEADER = { signature: 0x02014b50, length: 46, crcAt: 16 };
export const END = { signature: 0x06054b50, length: 22 };
export const ZIP64_END = { signature: 0x06064b50, length: 56 };
export const ZIP64_LOCATOR = { signature: 0x07064b50, length: 20 };

export const ZIP64_EXTRA = 0x0001;
/** In a 32-bit field, this says that the value is in a ZIP64 field. */
export const OVERFLOW = 0xffffffff;

export const STORED = 0;
export const DEFLATED = 8;

export function startsAsZip(head: Buffer): boolean {
  return head.length >= 4 && head.readUInt32LE(0) === LOCAL_HEADER.signature;
}
