import { RestitchError } from "../../errors.ts";
import { countObjects, MAX_NESTING } from "../../limits.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { Op } from "./opcodes.ts";
import { encodeText, protocol2Name } from "./spelling.ts";
import {
  call,
  type PyDict,
  PyFloat,
  PyGlobal,
  type PyObject,
  PyPersistentId,
  PyTuple,
  type PyValue,
} from "./values.ts";

const ENCODE = new PyGlobal("_codecs", "encode");
const GETATTR = new PyGlobal("builtins", "getattr");

/**
 * Writes protocol 2, the only one that `torch.load(weights_only=True)` takes. Shared and cyclic values stay so.
 * `spellTensor` says what stands for a tensor.
 */
export function pickle(value: PyValue, spellTensor?: (tensor: Tensor) => PyValue): Buffer {
  return new PickleWriter(2, spellTensor).run(value)[0] as Buffer;
}

/**
 * Writes protocol 4, with tensors' bytes inside the pickle. The record that `spellTensor` gives holds the tensor itself
 * where its bytes belong, and in the result it stands for them.
 */
export function pickleInline(value: PyValue, spellTensor: (tensor: Tensor) => PyValue): (Buffer | Tensor)[] {
  return new PickleWriter(4, spellTensor).run(value);
}

/** Its public methods are for a pickle too large to build as values first. */
export class PickleWriter {
  #bytes = Buffer.allocUnsafe(512);
  #length = 0;
  #depth = 0;
  #slots = 0;
  readonly #memo = new Map<PyValue, number>();
  readonly #globals = new Map<string, number>();
  readonly #spellTensor: ((tensor: Tensor) => PyValue) | undefined;
  readonly #protocol: 2 | 4;
  /** The tensor whose record is being written. */
  #spelling: Tensor | undefined;
  /** Each tensor whose bytes go inside the pickle, and where. */
  readonly #inline: [number, Tensor][] = [];

  constructor(protocol: 2 | 4 = 2, spellTensor?: (tensor: Tensor) => PyValue) {
    this.#protocol = protocol;
    this.#spellTensor = spellTensor;
  }

  run(value: PyValue): (Buffer | Tensor)[] {
    this.emit(Op.PROTO, this.#protocol, 1);
    this.value(value);
    this.emit(Op.STOP);
    const ends = [0, ...this.#inline.map(([at]) => at)];
    const parts = this.#inline.flatMap(([at, tensor], index) => [this.#bytes.subarray(ends[index], at), tensor]);
    return [...parts, this.#bytes.subarray(ends.at(-1), this.#length)];
  }

  get written(): Buffer {
    return this.#bytes.subarray(0, this.#length);
  }

  value(value: PyValue): void {
    if (value === null) this.emit(Op.NONE);
    else if (typeof value === "boolean") this.emit(value ? Op.NEWTRUE : Op.NEWFALSE);
    else if (typeof value === "bigint") this.#integer(value);
    else if (typeof value === "number" && Number.isSafeInteger(value)) this.#integer(value);
    else if (typeof value === "number") this.#float(value);
    else if (value instanceof PyFloat) this.#float(value.value);
    else if (value instanceof PyGlobal) this.#global(value);
    else if (!this.recall(this.#memo.get(value))) this.#compound(value);
  }

  #compound(value: string | Uint8Array | PyValue[] | PyDict | PyTuple | PyObject | PyPersistentId | Tensor): void {
    countObjects();
    if (++this.#depth > MAX_NESTING)
      throw new RestitchError("unsupported", `a value is nested over ${MAX_NESTING} deep`);
    if (typeof value === "string") {
      const text = encodeText(value);
      this.emit(Op.BINUNICODE, text.length, 4);
      this.raw(text);
      this.#remember(value);
    } else if (value instanceof Uint8Array && this.#protocol === 4) {
      this.#bytesHeader(value.length);
      this.raw(Buffer.from(value.buffer, value.byteOffset, value.length));
    } else if (value instanceof Uint8Array) {
      this.value(call(ENCODE, Buffer.from(value.buffer, value.byteOffset, value.length).toString("latin1"), "latin1"));
    } else if (Array.isArray(value)) {
      this.emit(Op.EMPTY_LIST);
      this.#remember(value);
      this.#items(value, Op.APPENDS);
    } else if (value instanceof Map) {
      this.emit(Op.EMPTY_DICT);
      this.#remember(value);
      this.#entries(value);
    } else if (value instanceof PyTuple) {
      this.#tuple(value.items);
    } else if (value instanceof PyPersistentId) {
      this.value(value.id);
      this.emit(Op.BINPERSID);
    } else if (value instanceof Tensor) {
      this.#tensor(value);
    } else {
      this.#object(value);
    }
    this.#depth--;
  }

  #tensor(tensor: Tensor): void {
    if (!this.#spellTensor) throw new RestitchError("unsupported", "a tensor cannot be stored in a bare pickle");
    if (tensor === this.#spelling) {
      this.#bytesHeader(tensor.byteLength);
      this.#inline.push([this.#length, tensor]);
      return;
    }
    if (this.#protocol === 4) this.#spelling = tensor;
    this.value(this.#spellTensor(tensor));
    this.#spelling = undefined;
    this.#remember(tensor);
  }

  #bytesHeader(length: number): void {
    this.emit(Op.BINBYTES8);
    this.#length = this.#bytes.writeBigUInt64LE(BigInt(length), this.#length);
  }

  #object(object: PyObject): void {
    this.value(object.callable);
    this.#tuple(object.args);
    if (object.keywords) this.value(object.keywords);
    this.emit(object.how === "call" ? Op.REDUCE : object.keywords ? Op.NEWOBJ_EX : Op.NEWOBJ);
    // An object that its own arguments refer to was finished while they were written: use that one.
    const finished = this.#memo.get(object);
    if (finished !== undefined) {
      this.emit(Op.POP);
      this.recall(finished);
      return;
    }
    this.#remember(object);
    if (object.items) this.#items(object.items, Op.APPENDS);
    if (object.entries) this.#entries(object.entries);
    if (object.state === undefined) return;
    this.value(object.state);
    this.emit(Op.BUILD);
  }

  #tuple(items: readonly PyValue[]): void {
    if (items.length > 3) {
      this.#items(items, Op.TUPLE);
      return;
    }
    for (const item of items) this.value(item);
    this.emit([Op.EMPTY_TUPLE, Op.TUPLE1, Op.TUPLE2, Op.TUPLE3][items.length]);
  }

  #entries(entries: PyDict): void {
    if (entries.size === 0) return;
    this.emit(Op.MARK);
    for (const [key, value] of entries) {
      this.value(key);
      this.value(value);
    }
    this.emit(Op.SETITEMS);
  }

  /** Writes some values after a mark and `opcode` after them, or nothing if there turn out to be none. */
  marked(writeValues: () => void, opcode: number): void {
    this.emit(Op.MARK);
    const start = this.#length;
    writeValues();
    if (this.#length > start) this.emit(opcode);
    else this.#length--;
  }

  #items(values: readonly PyValue[], opcode: number): void {
    if (values.length === 0) return;
    this.emit(Op.MARK);
    for (const value of values) this.value(value);
    this.emit(opcode);
  }

  #global(global: PyGlobal): void {
    if (this.recall(this.#globals.get(global.path))) return;
    const dot = global.name.lastIndexOf(".");
    if (dot >= 0) {
      this.value(call(GETATTR, new PyGlobal(global.module, global.name.slice(0, dot)), global.name.slice(dot + 1)));
      return;
    }
    if (global.path.includes("\n"))
      throw new RestitchError("damaged", `${JSON.stringify(global.path)} is no class name`);
    this.emit(Op.GLOBAL);
    this.raw(Buffer.from(this.#protocol === 2 ? protocol2Name(global) : `${global.module}\n${global.name}\n`));
    this.#globals.set(global.path, this.put());
  }

  #integer(value: number | bigint): void {
    if (value >= 0 && value < 256) {
      this.emit(Op.BININT1, Number(value), 1);
    } else if (value >= -(2 ** 31) && value < 2 ** 31) {
      this.emit(Op.BININT, Number(value) >>> 0, 4);
    } else {
      const big = BigInt(value);
      const length = ((big < 0n ? ~big : big).toString(2).length >> 3) + 1;
      const hex = BigInt.asUintN(8 * length, big)
        .toString(16)
        .padStart(2 * length, "0");
      if (length < 256) this.emit(Op.LONG1, length, 1);
      else this.emit(Op.LONG4, length, 4);
      this.raw(Buffer.from(hex, "hex").reverse());
    }
  }

  #float(value: number): void {
    this.emit(Op.BINFLOAT);
    this.#length = this.#bytes.writeDoubleBE(value, this.#length);
  }

  #remember(value: PyValue): void {
    this.#memo.set(value, this.put());
  }

  /** Memoizes what was written last, and gives its slot. */
  put(): number {
    const slot = this.#slots++;
    if (slot < 256) this.emit(Op.BINPUT, slot, 1);
    else this.emit(Op.LONG_BINPUT, slot, 4);
    return slot;
  }

  recall(slot: number | undefined): boolean {
    if (slot === undefined) return false;
    if (slot < 256) this.emit(Op.BINGET, slot, 1);
    else this.emit(Op.LONG_BINGET, slot, 4);
    return true;
  }

  /** Leaves room for eight bytes after the opcode, too. */
  emit(opcode: number, argument = 0, width = 0): void {
    this.#reserve(9);
    this.#bytes[this.#length++] = opcode;
    if (width > 0) this.#length = this.#bytes.writeUIntLE(argument, this.#length, width);
  }

  raw(bytes: Buffer): void {
    this.#reserve(bytes.length);
    this.#length += bytes.copy(this.#bytes, this.#length);
  }

  #reserve(count: number): void {
    if (this.#length + count <= this.#bytes.length) return;
    const grown = Buffer.allocUnsafe(2 * this.#length + count);
    this.#bytes.copy(grown, 0, 0, this.#length);
    this.#bytes = grown;
  }
}
