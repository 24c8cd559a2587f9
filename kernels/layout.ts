// The memory: tables and work space at fixed addresses, then the arena.

export const CRC_TABLES: usize = 0;
export const CRC_REMAINDER: usize = CRC_TABLES + 16 * 1024;
export const CRC_HISTORY: usize = CRC_REMAINDER + 1024;
export const CRC_HISTORY_BYTES: usize = 16 * 1024;
/** Room for the last few elements of a cast, before and after it. */
export const CAST_INPUT: usize = CRC_HISTORY + CRC_HISTORY_BYTES;
export const CAST_OUTPUT: usize = CAST_INPUT + 64;
/** The 256 results of a cast from 8 bits. */
export const LOOKUP_TABLE: usize = CAST_OUTPUT + 64;
export const ARENA: usize = 64 * 1024;
