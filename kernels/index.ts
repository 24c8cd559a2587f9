// The WebAssembly kernels, in AssemblyScript. `npm run build:kernels` compiles them into src/engine/kernels.
// Addresses here count from the start of the memory, not of the arena.

export { addProduct, blend, scaleBlocks, sumOfSquares } from "./arithmetic";
export { cast, lookUp } from "./cast";
export { crc32, spreadWithCrc32 } from "./crc";
export { copyGrid } from "./grid";
export { ARENA, LOOKUP_TABLE } from "./layout";
export { castToFloat8, decodeMxfp4, greatestMagnitude } from "./quantized";
export { hasFullExponent } from "./scan";
