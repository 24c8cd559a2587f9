// The memo slots whose values have tags. Python memoizes everything, and most of that is never fetched. So each block of
// 32 slots has a bit for each, and the number of its first tag in one dense list.

const PAGE_BITS = 14;
const IN_PAGE = (1 << PAGE_BITS) - 1;
/** An index is under 2 GiB, and a tag takes at least three of its bytes. */
const MAX_PAGES = 1 << (30 - PAGE_BITS);

/** Two lists of i32, as the addresses of their pages. Memory is zero until it is written. */
const BLOCKS = heap.alloc(4 * MAX_PAGES);
const TAGS = heap.alloc(4 * MAX_PAGES);
/** Pairs of a slot and its tag, by the slot's low bits. Each record fetches the same few fields and classes. */
const RECENT_SLOTS = 1 << 10;
const RECENT = memory.data(8 * RECENT_SLOTS, 8);
let tagCount = 0;
let lastSlot = -1;

// @inline
function addressIn(list: usize, index: i32): usize {
  const pageAt = list + 4 * (index >> PAGE_BITS);
  if (load<usize>(pageAt) === 0) store<usize>(pageAt, heap.alloc(4 << PAGE_BITS));
  return load<usize>(pageAt) + 4 * (index & IN_PAGE);
}

/** Slots must come in rising order. */
export function remember(slot: i32, tag: i32): void {
  const block = addressIn(BLOCKS, 2 * (slot >> 5));
  const bits = load<u32>(block);
  if (bits === 0) store<i32>(block, tagCount, 4);
  store<u32>(block, bits | (1 << (slot & 31)));
  store<i32>(addressIn(TAGS, tagCount++), tag);
  lastSlot = slot;
}

/** 0 for a slot that has no tag. */
// @inline
export function recall(slot: i32): i32 {
  const recent = RECENT + 8 * (slot & (RECENT_SLOTS - 1));
  if (load<i32>(recent) !== slot || load<i32>(recent, 4) === 0) {
    store<i32>(recent, slot);
    store<i32>(recent, lookUp(slot), 4);
  }
  return load<i32>(recent, 4);
}

function lookUp(slot: i32): i32 {
  if (slot < 0 || slot > lastSlot) return 0;
  const block = addressIn(BLOCKS, 2 * (slot >> 5));
  const bits = load<u32>(block);
  const bit = (<u32>1) << (slot & 31);
  return (bits & bit) === 0 ? 0 : load<i32>(addressIn(TAGS, load<i32>(block, 4) + popcnt(bits & (bit - 1))));
}
