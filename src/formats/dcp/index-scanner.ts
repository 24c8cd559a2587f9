// Streams an index, and takes the records of chunks and items out of it. They are nearly all of a large one. What is
// left is a small pickle, in which persistent ids stand for them, for the ordinary reader.
import { FIXED_LENGTHS, instructionEnd, LENGTH_WIDTHS, Op, readUnsigned } from "../../encodings/pickle/opcodes.ts";
import { PyPersistentId } from "../../encodings/pickle/values.ts";
import { PickleWriter } from "../../encodings/pickle/write.ts";
import { RestitchError } from "../../errors.ts";
import { Column, NO_ID, type Records, type Run } from "./columns.ts";
import { RecordReader } from "./record-reader.ts";

/** No record is begun this near the end of a window, where it might be cut. */
const MARGIN_BYTES = 2 ** 11;
/** The instruction that puts a run into its list or dict. */
const CLOSERS = { chunks: Op.APPENDS, items: Op.SETITEMS };
/** Megatron ends its index with every rank's save plan, which is nearly as long as the rest and says nothing new. */
const PLANS_FIELD = "all_local_plans";

function unusual(what: string): RestitchError {
  return new RestitchError("unsupported", `the index cannot be streamed: ${what}`);
}

export class IndexScanner {
  readonly #reader = new RecordReader();
  readonly records: Records = this.#reader.records;
  /** The pickle without its records, once the scan has reached its STOP. */
  rest: Buffer | undefined;
  readonly #kept = new PickleWriter();
  /** The slots that kept instructions fill. Each one's row is its slot in `rest`. */
  readonly #keptSlots = new Column();
  #run: Run | undefined;
  /** The ids of what the last two kept instructions pushed. */
  #top = NO_ID;
  #below = NO_ID;
  readonly #plansField = this.records.ids.ofText(PLANS_FIELD);
  #isInPlans = false;

  /** Gives how many of these bytes it took. The next window must begin with the others. */
  scan(window: Buffer, isLast: boolean): number {
    const reader = this.#reader;
    reader.open(window);
    const limit = isLast ? window.length : window.length - MARGIN_BYTES;
    let at = 0;
    while (at < limit && !this.rest && !this.#isInPlans) {
      const run = window[at] === Op.BINGET || window[at] === Op.LONG_BINGET ? reader.read(at, limit) : undefined;
      const end = run?.end ?? instructionEnd(window, at);
      if (!(end <= window.length)) break;
      if (run) this.#extendRun(run);
      else if (window[at] !== Op.FRAME) this.#keep(window, at, end);
      at = end;
    }
    if (this.#isInPlans) at = this.#skipPlans(window, at);
    if (!this.rest && (isLast || at === 0)) throw unusual("an instruction does not end");
    return at;
  }

  /**
   * Goes to the pickle's end, and keeps nothing. `verify` parses them apart. If the name was not that of the index's own
   * field, what has been kept is no index, and the file is parsed whole.
   */
  #skipPlans(window: Buffer, from: number): number {
    let at = from;
    while (at < window.length && window[at] !== Op.STOP) {
      const end = FIXED_LENGTHS[window[at]] > 0 ? at + FIXED_LENGTHS[window[at]] : instructionEnd(window, at);
      if (!(end <= window.length)) return at;
      at = end;
    }
    if (at === window.length) return at;
    for (const opcode of [Op.NONE, Op.SETITEMS, Op.BUILD, Op.STOP]) this.#kept.emit(opcode);
    this.rest = this.#kept.written;
    return at;
  }

  #extendRun({ kind, first, count }: Run): void {
    if (this.#run?.kind !== kind) {
      this.#endRun(0);
      this.#run = { kind, first, count: 0 };
    }
    this.#run.count += count;
  }

  /** One value stands for a run only where `opcode` takes all of it. Elsewhere each record gets its own. */
  #endRun(opcode: number): void {
    if (!this.#run) return;
    const { kind, first, count } = this.#run;
    const step = opcode === CLOSERS[kind] ? count : 1;
    for (let row = first; row < first + count; row += step) {
      const standIn = new PyPersistentId(null);
      this.records.runs.set(standIn, { kind, first: row, count: step });
      this.#keepId(this.records.ids.add(standIn));
      if (kind === "items") this.#kept.emit(Op.NONE);
    }
    this.#run = undefined;
    this.#top = NO_ID;
  }

  #keep(bytes: Buffer, at: number, end: number): void {
    const reader = this.#reader;
    const opcode = bytes[at];
    this.#endRun(opcode);
    if (opcode === Op.MEMOIZE || opcode === Op.BINPUT || opcode === Op.LONG_BINPUT) {
      if (opcode !== Op.MEMOIZE && readUnsigned(bytes, at + 1, end - at - 1) !== reader.slots)
        throw unusual("its memo is not filled in order");
      this.#keptSlots.push(reader.slots);
      reader.fillSlot(this.#top);
      this.#kept.emit(Op.MEMOIZE);
      return;
    }
    const isFetch = opcode === Op.BINGET || opcode === Op.LONG_BINGET;
    const id = isFetch ? this.#keepFetch(readUnsigned(bytes, at + 1, end - at - 1)) : this.#idOf(bytes, at, end);
    this.#below = this.#top;
    this.#top = id;
    this.#isInPlans = id === this.#plansField;
    if (isFetch) return;
    if (opcode === Op.BINPERSID) throw unusual("it has persistent ids of its own");
    if (end === at + 1) this.#kept.emit(opcode);
    else this.#kept.raw(bytes.subarray(at, end));
    if (opcode === Op.STOP) this.rest = this.#kept.written;
  }

  #keepFetch(slot: number): number {
    const row = this.#keptSlots.search(slot);
    const id = this.#reader.recall(slot);
    if (row >= 0) this.#kept.emit(Op.LONG_BINGET, row, 4);
    else if (id !== NO_ID) this.#keepId(id);
    else throw unusual("a record is shared");
    return id;
  }

  #keepId(id: number): void {
    this.#kept.emit(Op.BININT, id, 4);
    this.#kept.emit(Op.BINPERSID);
  }

  /** Records fetch texts and classes that were first spelt outside them. */
  #idOf(bytes: Buffer, at: number, end: number): number {
    const reader = this.#reader;
    const opcode = bytes[at];
    const { values } = this.records.ids;
    if (opcode === Op.SHORT_BINUNICODE || opcode === Op.BINUNICODE)
      return reader.idOfText(at + 1 + LENGTH_WIDTHS[opcode], end);
    if (opcode === Op.STACK_GLOBAL) return reader.idOfClass(values[this.#below], values[this.#top]);
    if (opcode !== Op.GLOBAL) return NO_ID;
    const [module, name] = bytes.toString("utf8", at + 1, end).split("\n");
    return reader.idOfClass(module, name);
  }
}
