// A hash table from short runs of bytes to one i32 each. An entry is that number, its key's hash, kind and length, and
// then the key.

const HASH_AT: usize = 4;
const LABEL_AT: usize = 8;
const KEY_AT: usize = 12;
const MULTIPLIER: u64 = ((<u64>0x9e3779b9) << 32) | 0x7f4a7c15;

let capacity: u32 = 1 << 10;
let table = heap.alloc(4 * capacity);
let count: u32 = 0;

// @inline
function hashOf(key: usize, length: usize): u32 {
  let hash = <u64>length;
  let done: usize = 0;
  for (; done + 8 <= length; done += 8) hash = rotl(hash ^ load<u64>(key + done), 29) * MULTIPLIER;
  for (; done < length; done++) hash = rotl(hash ^ load<u8>(key + done), 29) * MULTIPLIER;
  return <u32>((hash * MULTIPLIER) >> 32);
}

// @inline
function isSame(a: usize, b: usize, length: usize): bool {
  let done: usize = 0;
  while (done + 8 <= length && load<u64>(a + done) === load<u64>(b + done)) done += 8;
  while (done < length && load<u8>(a + done) === load<u8>(b + done)) done++;
  return done === length;
}

/** The address of the key's number, which is 0 for a new key. Keys of different kinds are never equal. */
export function intern(kind: i32, key: usize, length: usize): usize {
  const hash = hashOf(key, length);
  const label = ((<i32>length) << 2) | kind;
  let cell = hash & (capacity - 1);
  for (; load<usize>(table + 4 * cell) !== 0; cell = (cell + 1) & (capacity - 1)) {
    const entry = load<usize>(table + 4 * cell);
    if (load<i32>(entry, LABEL_AT) === label && isSame(entry + KEY_AT, key, length)) return entry;
  }
  const entry = heap.alloc(KEY_AT + length);
  store<u32>(entry, hash, HASH_AT);
  store<i32>(entry, label, LABEL_AT);
  memory.copy(entry + KEY_AT, key, length);
  store<usize>(table + 4 * cell, entry);
  if (++count > capacity / 2) grow();
  return entry;
}

function grow(): void {
  const oldEnd = table + 4 * capacity;
  let old = table;
  capacity *= 2;
  table = heap.alloc(4 * capacity);
  for (; old < oldEnd; old += 4) {
    const entry = load<usize>(old);
    if (entry === 0) continue;
    let cell = load<u32>(entry, HASH_AT) & (capacity - 1);
    while (load<usize>(table + 4 * cell) !== 0) cell = (cell + 1) & (capacity - 1);
    store<usize>(table + 4 * cell, entry);
  }
}
