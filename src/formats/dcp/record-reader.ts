// Reads the records of chunks and items from a pickle into columns, where they are spelt as torch or we spell them.
import { Op, readUnsigned } from "../../encodings/pickle/opcodes.ts";
import { decodeText } from "../../encodings/pickle/spelling.ts";
import { Column, NO_ID, Records, type Run } from "./columns.ts";

/** Ids that are given out first: the fields of records, which are texts, and then `None` and the classes. */
const FIELDS = ["offsets", "sizes", "fqn", "offset", "index", "relative_path", "length", "transform_descriptors"];
const [OFFSETS, SIZES, FQN, OFFSET, INDEX, PATH, LENGTH, TRANSFORMS] = FIELDS.map((_, at) => 1 + at);
const [NONE, SIZE, CHUNK, ITEM_KEY, ITEM_PLACE] = [1, 2, 3, 4, 5].map((at) => FIELDS.length + at);
const RECORD_CLASSES = new Map([
  ["ChunkStorageMetadata", CHUNK],
  ["MetadataIndex", ITEM_KEY],
  ["_StorageInfo", ITEM_PLACE],
]);

/** A field's value is a count, or the complement of an id. This one is anything else. */
const UNKNOWN = ~NO_ID;
const TUPLES = [Op.EMPTY_TUPLE, Op.TUPLE1, Op.TUPLE2, Op.TUPLE3];
const CACHED_SLOTS = 2 ** 13;
// With these bounds, no record stands for much more than the limit on a pickle's expansion allows.
const MAX_TEXT_BYTES = 255;
const MAX_AXES = 8;

export class RecordReader {
  readonly records = new Records();
  bytes: Buffer = Buffer.alloc(0);
  at = 0;
  /** How many memo slots have been filled. */
  slots = 0;
  /** The slots whose values have ids. Python memoizes everything, and most of that is never fetched. */
  readonly #knownSlots = new Column();
  readonly #knownIds = new Column();
  readonly #cachedSlots = new Int32Array(CACHED_SLOTS);
  readonly #cachedIds = new Int32Array(CACHED_SLOTS);
  readonly #fields = new Float64Array(1 + FIELDS.length);
  readonly #lengths: number[] = [];

  constructor() {
    for (const field of FIELDS) this.records.ids.ofText(field);
    while (this.records.ids.values.length <= ITEM_PLACE) this.records.ids.add(null);
  }

  /** Reads the chunk or the item that begins here. If none does, it moves nowhere. */
  read(): Run["kind"] | undefined {
    const { at, slots } = this;
    const known = this.#knownSlots.length;
    const type = this.#fetch(this.#next());
    if (type === CHUNK && this.#chunk()) return "chunks";
    if (type === ITEM_KEY && this.#item()) return "items";
    this.at = at;
    this.slots = slots;
    this.#knownSlots.length = known;
    this.#knownIds.length = known;
    return undefined;
  }

  /** Notes the value of the next slot. */
  remember(id: number): void {
    this.#knownSlots.push(this.slots);
    this.#knownIds.push(id);
  }

  recall(slot: number): number {
    const line = slot & (CACHED_SLOTS - 1);
    if (this.#cachedSlots[line] === slot && this.#cachedIds[line] !== NO_ID) return this.#cachedIds[line];
    const row = this.#knownSlots.search(slot);
    if (row < 0) return NO_ID;
    this.#cachedSlots[line] = slot;
    this.#cachedIds[line] = this.#knownIds.get(row);
    return this.#cachedIds[line];
  }

  idOfText(start: number, end: number): number {
    if (end - start > MAX_TEXT_BYTES || end > this.bytes.length) return NO_ID;
    return this.records.ids.ofText(decodeText(this.bytes, start, end));
  }

  idOfClass(module: unknown, name: unknown): number {
    if (typeof module !== "string" || typeof name !== "string") return NO_ID;
    return module === "torch" && name === "Size" ? SIZE : (RECORD_CLASSES.get(name) ?? NO_ID);
  }

  #chunk(): boolean {
    const fields = this.#fields;
    if (!this.#instance() || !this.#isShape(fields[OFFSETS]) || !this.#isShape(fields[SIZES])) return false;
    this.records.chunks.push(~fields[OFFSETS], ~fields[SIZES]);
    return true;
  }

  #item(): boolean {
    const fields = this.#fields;
    if (!this.#instance()) return false;
    const name = fields[FQN];
    const offset = fields[OFFSET] === ~NONE ? ~this.records.ids.ofShape([]) : fields[OFFSET];
    const hint = fields[INDEX];
    if (!this.#isText(name) || !this.#isShape(offset)) return false;
    if (this.#fetch(this.#next()) !== ITEM_PLACE || !this.#instance()) return false;
    if (!this.#isText(fields[PATH]) || fields[OFFSET] < 0 || fields[LENGTH] < 0) return false;
    if (fields[TRANSFORMS] !== ~NONE) return false;
    this.records.items.push(~name, ~offset, hint, ~fields[PATH], fields[OFFSET], fields[LENGTH]);
    return true;
  }

  #isText(value: number): boolean {
    return value < 0 && typeof this.records.ids.values[~value] === "string";
  }

  #isShape(value: number): boolean {
    return value < 0 && Array.isArray(this.records.ids.values[~value]);
  }

  /** Reads what follows an instance's class into `#fields`. */
  #instance(): boolean {
    if (this.#next() !== Op.EMPTY_TUPLE || this.#next() !== Op.NEWOBJ || this.#next() !== Op.EMPTY_DICT) return false;
    const fields = this.#fields;
    for (let field = 0; field < fields.length; field++) fields[field] = ~NONE;
    let opcode = this.#next();
    const isMarked = opcode === Op.MARK;
    if (isMarked) opcode = this.#next();
    do {
      const field = -1 - this.#value(opcode);
      if (field < OFFSETS || field > TRANSFORMS) return false;
      const value = this.#value(this.#next());
      if (value === UNKNOWN) return false;
      fields[field] = value;
      opcode = this.#next();
    } while (isMarked && opcode !== Op.SETITEMS);
    return (isMarked || opcode === Op.SETITEM) && this.#next() === Op.BUILD;
  }

  #value(opcode: number): number {
    if (opcode === Op.BINGET || opcode === Op.LONG_BINGET) {
      const id = this.#fetch(opcode);
      return ~(id === SIZE ? this.#size() : id);
    }
    if (opcode !== Op.SHORT_BINUNICODE && opcode !== Op.BINUNICODE)
      return opcode === Op.NONE ? ~NONE : this.#count(opcode);
    const length = this.#argument(opcode === Op.BINUNICODE ? 4 : 1);
    this.at += length;
    return ~this.#memoized(this.idOfText(this.at - length, this.at));
  }

  /** Reads what follows the class `torch.Size`. */
  #size(): number {
    let opcode = this.#next();
    const isMarked = opcode === Op.MARK;
    if (isMarked) opcode = this.#next();
    let axes = 0;
    for (; opcode !== (isMarked ? Op.TUPLE : TUPLES[Math.min(axes, 3)]); opcode = this.#next()) {
      const length = this.#count(opcode);
      if (length < 0 || axes === (isMarked ? MAX_AXES : 3)) return NO_ID;
      this.#lengths[axes++] = length;
    }
    if (this.#next() !== Op.TUPLE1 || this.#next() !== Op.REDUCE) return NO_ID;
    return this.#memoized(this.records.ids.ofShape(this.#lengths, axes));
  }

  #count(opcode: number): number {
    if (opcode === Op.BININT1) return this.bytes[this.at++] | 0;
    if (opcode === Op.BININT2) return this.bytes[this.at++] | (this.bytes[this.at++] << 8);
    if (opcode === Op.BININT) return Math.max(this.#argument(4) | 0, UNKNOWN);
    const width = opcode === Op.LONG1 ? this.bytes[this.at++] : 0;
    if (!(width > 0 && width <= 6 && this.at + width <= this.bytes.length)) return UNKNOWN;
    this.at += width;
    return Math.max(this.bytes.readIntLE(this.at - width, width), UNKNOWN);
  }

  #fetch(opcode: number): number {
    if (opcode === Op.BINGET) return this.recall(this.bytes[this.at++]);
    return opcode === Op.LONG_BINGET ? this.recall(this.#argument(4)) : NO_ID;
  }

  #memoized(id: number): number {
    const opcode = this.bytes[this.at];
    if (opcode === Op.MEMOIZE || opcode === Op.BINPUT || opcode === Op.LONG_BINPUT) this.remember(id);
    return id;
  }

  #argument(width: number): number {
    this.at += width;
    return readUnsigned(this.bytes, this.at - width, width);
  }

  /** The next opcode that does more than fill the next slot or begin a frame. Past the end it is 0, which is none. */
  #next(): number {
    for (;;) {
      const opcode = this.bytes[this.at++] | 0;
      if (opcode === (0x94 satisfies typeof Op.MEMOIZE)) this.slots++;
      else if (opcode === (0x95 satisfies typeof Op.FRAME)) this.at += 8;
      else if (opcode !== (0x71 satisfies typeof Op.BINPUT) && opcode !== (0x72 satisfies typeof Op.LONG_BINPUT))
        return opcode;
      else if (this.#argument(opcode === Op.BINPUT ? 1 : 4) !== this.slots++) return 0;
    }
  }
}
