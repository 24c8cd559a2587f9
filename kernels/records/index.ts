// Reads the records of chunks and items in a DCP index, where they are spelt as torch or we spell them. It is a module
// of its own, with a memory that grows. src/formats/dcp/record-reader.ts drives it.

import { intern } from "./intern";
import { recall, remember } from "./memo";

/** Each gives the id of a value that is met for the first time. The text lies in the window, and the shape in `LENGTHS`. */
declare function idOfText(start: usize, end: usize): i32;
declare function idOfShape(axes: i32): i32;

const MARK = 0x28;
const EMPTY_TUPLE = 0x29;
const BININT = 0x4a;
const BININT1 = 0x4b;
const BININT2 = 0x4d;
const NONE = 0x4e;
const REDUCE = 0x52;
const BINUNICODE = 0x58;
const BUILD = 0x62;
const BINGET = 0x68;
const LONG_BINGET = 0x6a;
const BINPUT = 0x71;
const LONG_BINPUT = 0x72;
const SETITEM = 0x73;
const TUPLE = 0x74;
const SETITEMS = 0x75;
const EMPTY_DICT = 0x7d;
const NEWOBJ = 0x81;
const TUPLE1 = 0x85;
const LONG1 = 0x8a;
const SHORT_BINUNICODE = 0x8c;
const MEMOIZE = 0x94;
const FRAME = 0x95;

/** A value is a count, or the complement of a tag: an id, and in two bits below it, a kind. */
const TEXT = 1;
const SHAPE = 2;
const UNKNOWN = ~0;

/** The ids that the driver gives out first: the fields of records, and then `None` and the classes. */
const OFFSETS = 1;
const SIZES = 2;
const FQN = 3;
const OFFSET = 4;
const INDEX = 5;
const PATH = 6;
const LENGTH = 7;
const TRANSFORMS = 8;
const NO_VALUE = ~(9 << 2);
const SIZE_CLASS = 10 << 2;
const CHUNK_CLASS = 11 << 2;
const KEY_CLASS = 12 << 2;
const PLACE_CLASS = 13 << 2;

// With these bounds, no record stands for much more than the limit on a pickle's expansion allows.
const MAX_TEXT_BYTES: usize = 255;
const MAX_AXES = 8;
const MAX_MEMOIZED = 16;
/** Zeros after the window, which end any record that runs past it. */
const PADDING: usize = 32;

export const MAX_ROWS = 1024;
/** Six columns, `8 * MAX_ROWS` bytes apart, with a row for each record of the last run. Four are i32, and two f64. */
export const ROWS = heap.alloc(6 * 8 * MAX_ROWS);
export const LENGTHS = heap.alloc(8 * MAX_AXES);
const FIELDS = heap.alloc(8 * (TRANSFORMS + 1));
/** Slots and tags, which are remembered only once their record has proved whole. */
const MEMOIZED = heap.alloc(8 * MAX_MEMOIZED);

let start: usize = 0;
let end: usize = 0;
let room: usize = 0;
let at: usize = 0;
let slots = 0;
let memoizedCount = 0;
let rows = 0;

/** Where to put the next `length` bytes of the pickle. */
export function openWindow(length: usize): usize {
  if (length >= room) {
    room = length + 1;
    start = heap.alloc(room + PADDING);
  }
  end = start + length;
  memory.fill(end, 0, PADDING);
  return start;
}

/** For a memo slot that an instruction outside any record fills. An id of 0 is that of no value. */
export function fillSlot(id: i32, isText: bool): void {
  if (id !== 0) remember(slots, (id << 2) | (isText ? TEXT : 0));
  slots++;
}

export function idInSlot(slot: i32): i32 {
  return recall(slot) >> 2;
}

export function slotCount(): i32 {
  return slots;
}

export function rowCount(): i32 {
  return rows;
}

export function runEnd(): usize {
  return at - start;
}

/** Reads the records of one class that begin at `from`, and before `limit`. Gives the class's id, or 0 if there is none. */
export function readRun(from: usize, limit: usize): i32 {
  let runClass = 0;
  at = start + from;
  for (rows = 0; rows < MAX_ROWS && at < start + limit; rows++) {
    const began = at;
    const filled = slots;
    memoizedCount = 0;
    const type = fetch(<i32>load<u8>(at++));
    const isAlike = rows === 0 || type === runClass;
    if (!(isAlike && (type === CHUNK_CLASS ? chunk() : type === KEY_CLASS && item()))) {
      at = began;
      slots = filled;
      break;
    }
    for (let pair = MEMOIZED; pair < MEMOIZED + 8 * memoizedCount; pair += 8)
      remember(load<i32>(pair), load<i32>(pair, 4));
    runClass = type;
  }
  return runClass >> 2;
}

// @inline
function field(id: i32): i64 {
  return load<i64>(FIELDS + 8 * id);
}

// @inline
function put(column: i32, value: i64): void {
  if (column < 4) store<i32>(ROWS + 8 * MAX_ROWS * column + 4 * rows, <i32>value);
  else store<f64>(ROWS + 8 * (MAX_ROWS * column + rows), <f64>value);
}

/** Puts the value's id in a column, if it is of this kind. */
// @inline
function putId(column: i32, value: i64, kind: i32): bool {
  put(column, ~value >> 2);
  return value < 0 && (~value & 3) === kind;
}

function chunk(): bool {
  return instance() && putId(0, field(OFFSETS), SHAPE) && putId(1, field(SIZES), SHAPE);
}

function item(): bool {
  if (!instance() || !putId(0, field(FQN), TEXT)) return false;
  if (!putId(1, field(OFFSET) === NO_VALUE ? <i64>~shapeTag(0) : field(OFFSET), SHAPE)) return false;
  put(2, field(INDEX) > i32.MAX_VALUE ? -1 : max(field(INDEX), -1));
  if (fetch(next()) !== PLACE_CLASS || !instance() || !putId(3, field(PATH), TEXT)) return false;
  put(4, field(OFFSET));
  put(5, field(LENGTH));
  return field(OFFSET) >= 0 && field(LENGTH) >= 0 && field(TRANSFORMS) === NO_VALUE;
}

/** Reads what follows an instance's class into `FIELDS`. */
function instance(): bool {
  if (next() !== EMPTY_TUPLE || next() !== NEWOBJ || next() !== EMPTY_DICT) return false;
  for (let id = OFFSETS; id <= TRANSFORMS; id++) store<i64>(FIELDS + 8 * id, NO_VALUE);
  let opcode = next();
  const isMarked = opcode === MARK;
  if (isMarked) opcode = next();
  do {
    const id = ~value(opcode) >> 2;
    if (id < OFFSETS || id > TRANSFORMS) return false;
    const found = value(next());
    if (found === UNKNOWN) return false;
    store<i64>(FIELDS + 8 * <i32>id, found);
    opcode = next();
  } while (isMarked && opcode !== SETITEMS);
  return (isMarked || opcode === SETITEM) && next() === BUILD;
}

// @inline
function value(opcode: i32): i64 {
  if (opcode === BINGET || opcode === LONG_BINGET) {
    const tag = fetch(opcode);
    return ~(tag === SIZE_CLASS ? size() : tag);
  }
  if (opcode === SHORT_BINUNICODE || opcode === BINUNICODE) return ~text(opcode === BINUNICODE ? 4 : 1);
  return opcode === NONE ? NO_VALUE : count(opcode);
}

function text(width: usize): i32 {
  const length = <usize>argument(width);
  if (length > MAX_TEXT_BYTES || at + length > end) return 0;
  const tagAt = intern(TEXT, at, length);
  at += length;
  if (load<i32>(tagAt) === 0) store<i32>(tagAt, (idOfText(at - length - start, at - start) << 2) | TEXT);
  return memoized(load<i32>(tagAt));
}

/** Reads what follows the class `torch.Size`. */
function size(): i32 {
  let opcode = next();
  const isMarked = opcode === MARK;
  if (isMarked) opcode = next();
  let axes = 0;
  for (; opcode !== (isMarked ? TUPLE : axes === 0 ? EMPTY_TUPLE : TUPLE1 + axes - 1); opcode = next()) {
    const length = count(opcode);
    if (length < 0 || axes === (isMarked ? MAX_AXES : 3)) return 0;
    store<f64>(LENGTHS + 8 * axes++, <f64>length);
  }
  return next() === TUPLE1 && next() === REDUCE ? memoized(shapeTag(axes)) : 0;
}

function shapeTag(axes: i32): i32 {
  const tagAt = intern(SHAPE, LENGTHS, 8 * axes);
  if (load<i32>(tagAt) === 0) store<i32>(tagAt, (idOfShape(axes) << 2) | SHAPE);
  return load<i32>(tagAt);
}

// @inline
function count(opcode: i32): i64 {
  if (opcode === BININT1) return argument(1);
  if (opcode === BININT2) return argument(2);
  if (opcode === BININT) return max(argument(4), UNKNOWN);
  const width = opcode === LONG1 ? argument(1) : 0;
  if (width === 0 || width > 6) return UNKNOWN;
  const unused = <i64>(64 - 8 * width);
  at += width;
  return max((load<i64>(at - width) << unused) >> unused, UNKNOWN);
}

// @inline
function fetch(opcode: i32): i32 {
  return opcode === BINGET ? recall(argument(1)) : opcode === LONG_BINGET ? recall(argument(4)) : 0;
}

/** Notes that the next slot takes this tag, if the next instruction fills one. */
function memoized(tag: i32): i32 {
  const opcode = <i32>load<u8>(at);
  if (opcode !== MEMOIZE && opcode !== BINPUT && opcode !== LONG_BINPUT) return tag;
  if (memoizedCount === MAX_MEMOIZED) return 0;
  store<i32>(MEMOIZED + 8 * memoizedCount, slots);
  store<i32>(MEMOIZED + 8 * memoizedCount++, tag, 4);
  return tag;
}

// @inline
function argument(width: usize): i32 {
  at += width;
  return width === 1 ? <i32>load<u8>(at - 1) : width === 2 ? <i32>load<u16>(at - 2) : load<i32>(at - 4);
}

/** The next opcode that does more than fill the next slot or begin a frame. Past the end it is 0, which is none. */
// @inline
function next(): i32 {
  let opcode = argument(1);
  for (; ; opcode = argument(1)) {
    if (opcode === MEMOIZE) slots++;
    else if (opcode === FRAME) at += 8;
    else if (opcode !== BINPUT && opcode !== LONG_BINPUT) break;
    else if (argument(opcode === BINPUT ? 1 : 4) !== slots++) return 0;
  }
  return opcode;
}
