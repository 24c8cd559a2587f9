import { isUtf8 } from "node:buffer";
import { RestitchError } from "../../errors.ts";
import { assertHeapLeft, MAX_INTEGER_BYTES, overLimit } from "../../limits.ts";
import { Expansion, type Shared } from "./expansion.ts";
import { FIXED_LENGTHS, instructionEnd, LENGTH_WIDTHS, Op, readUnsigned, survey } from "./opcodes.ts";
import { decodeText, modernGlobal } from "./spelling.ts";
import {
  call,
  float,
  itemsOf,
  type PyDict,
  PyGlobal,
  PyObject,
  PyPersistentId,
  PyTuple,
  type PyValue,
} from "./values.ts";

/** A format's chances to put its own meaning in place of a record. Returning `undefined` keeps the record. */
export interface UnpickleHooks {
  persistent?(id: PyValue): PyValue | undefined;
  call?(callable: PyGlobal, args: PyValue[]): PyValue | undefined;
  /** Attributes by which instances of a class become lists, so that a large index is compact from the start. */
  compact?(type: PyGlobal): readonly string[] | undefined;
}

const SET = new PyGlobal("builtins", "set");
const FROZENSET = new PyGlobal("builtins", "frozenset");
const BYTEARRAY = new PyGlobal("builtins", "bytearray");
const EMPTY_TUPLE = new PyTuple([]);
const HEAP_CHECK_BYTES = 2 ** 16;

/** Reads the pickle at `start`, executing nothing. Byte strings in the result are views of `bytes`. */
export function unpickle(bytes: Buffer, hooks: UnpickleHooks = {}, start = 0): PyValue {
  if (bytes[start] !== Op.PROTO && start < bytes.length) {
    throw new RestitchError("damaged", "it does not begin as a pickle of protocol 2 to 5 does");
  }
  const plan = survey(bytes, start);
  if (!plan) throw new RestitchError("damaged", "the pickle is truncated: it ends before its STOP");
  try {
    return new Reader(bytes, hooks, plan.fetched).run(start);
  } catch (error) {
    // Such as a dict of over 2^24 entries.
    throw error instanceof RangeError ? overLimit(`the pickle is more than Node can hold (${error.message})`) : error;
  }
}

class Reader {
  readonly #bytes: Buffer;
  readonly #hooks: UnpickleHooks;
  /** Python memoizes nearly everything. Keeping only what is fetched later lets the rest be collected. */
  readonly #fetched: Uint8Array;
  readonly #memo = new Map<number, Shared>();
  readonly #stack: PyValue[] = [];
  readonly #marks: number[] = [];
  readonly #expansion: Expansion;
  #at = 0;
  /** The list that stands for an instance of a compacted class, and for its state too, until it is built. */
  #compacted: PyValue[] | undefined;
  #compactFields: readonly string[] = [];

  constructor(bytes: Buffer, hooks: UnpickleHooks, fetched: Uint8Array) {
    this.#bytes = bytes;
    this.#hooks = hooks;
    this.#fetched = fetched;
    this.#expansion = new Expansion(bytes.length);
  }

  run(start: number): PyValue {
    const bytes = this.#bytes;
    const stack = this.#stack;
    let memoized = 0;
    let heapCheckAt = start + HEAP_CHECK_BYTES;
    for (let at = start, end = 0; ; at = end) {
      this.#at = at;
      if (at > heapCheckAt) {
        assertHeapLeft();
        heapCheckAt = at + HEAP_CHECK_BYTES;
      }
      end = FIXED_LENGTHS[bytes[at]] > 0 ? at + FIXED_LENGTHS[bytes[at]] : instructionEnd(bytes, at);
      // The commonest instructions are here, with literal cases so that the switch compiles to a jump table.
      switch (bytes[at]) {
        case 0x94 satisfies typeof Op.MEMOIZE:
          this.#remember(memoized++);
          break;
        case 0x71 satisfies typeof Op.BINPUT:
        case 0x72 satisfies typeof Op.LONG_BINPUT:
          this.#remember(readUnsigned(bytes, at + 1, end - at - 1));
          memoized++;
          break;
        case 0x68 satisfies typeof Op.BINGET:
        case 0x6a satisfies typeof Op.LONG_BINGET:
          stack.push(this.#recall(readUnsigned(bytes, at + 1, end - at - 1)));
          break;
        case 0x4b satisfies typeof Op.BININT1:
          stack.push(bytes[at + 1]);
          break;
        case 0x4d satisfies typeof Op.BININT2:
          stack.push(bytes[at + 1] | (bytes[at + 2] << 8));
          break;
        case 0x4a satisfies typeof Op.BININT:
          stack.push(readUnsigned(bytes, at + 1, 4) | 0);
          break;
        case 0x28 satisfies typeof Op.MARK:
          this.#marks.push(stack.length);
          break;
        case 0x29 satisfies typeof Op.EMPTY_TUPLE:
          stack.push(EMPTY_TUPLE);
          break;
        case 0x7d satisfies typeof Op.EMPTY_DICT:
          stack.push(this.#isFilling(stack[stack.length - 1]) ? stack[stack.length - 1] : new Map());
          break;
        case 0x85 satisfies typeof Op.TUPLE1:
          stack.push(new PyTuple([this.#pop()]));
          break;
        case 0x86 satisfies typeof Op.TUPLE2: {
          const second = this.#pop();
          stack.push(new PyTuple([this.#pop(), second]));
          break;
        }
        case 0x75 satisfies typeof Op.SETITEMS:
          this.#setItems(this.#popMark());
          break;
        case 0x52 satisfies typeof Op.REDUCE:
          this.#reduce();
          break;
        case 0x81 satisfies typeof Op.NEWOBJ:
          this.#create();
          break;
        case 0x62 satisfies typeof Op.BUILD:
          this.#build();
          break;
        case 0x2e satisfies typeof Op.STOP:
          this.#expansion.check(stack[this.#below(1)]);
          return this.#pop();
        default:
          if (LENGTH_WIDTHS[bytes[at]] > 0)
            stack.push(this.#payload(bytes[at], at + 1 + LENGTH_WIDTHS[bytes[at]], end));
          else this.#runRare(at, end);
      }
    }
  }

  #payload(opcode: number, start: number, end: number): PyValue {
    switch (opcode) {
      case Op.SHORT_BINBYTES:
      case Op.BINBYTES:
      case Op.BINBYTES8:
        return this.#bytes.subarray(start, end);
      case Op.BYTEARRAY8:
        return call(BYTEARRAY, this.#bytes.subarray(start, end));
      case Op.LONG1:
      case Op.LONG4:
        return decodeInteger(this.#bytes.subarray(start, end));
      case Op.SHORT_BINSTRING:
      case Op.BINSTRING:
        // Python 2's str is text or bytes. Only decoding tells, and bytes must not be mangled.
        return isUtf8(this.#bytes.subarray(start, end))
          ? decodeText(this.#bytes, start, end)
          : this.#bytes.subarray(start, end);
      default:
        return decodeText(this.#bytes, start, end);
    }
  }

  #runRare(at: number, end: number): unknown {
    const bytes = this.#bytes;
    const stack = this.#stack;
    switch (bytes[at]) {
      case Op.NONE:
        return stack.push(null);
      case Op.NEWTRUE:
      case Op.NEWFALSE:
        return stack.push(bytes[at] === Op.NEWTRUE);
      case Op.BINFLOAT:
        return stack.push(float(bytes.readDoubleBE(at + 1)));
      case Op.EMPTY_LIST:
        return stack.push([]);
      case Op.TUPLE3:
        return stack.push(new PyTuple(stack.splice(this.#below(3))));
      case Op.TUPLE:
        return stack.push(new PyTuple(stack.splice(this.#popMark())));
      case Op.EMPTY_SET:
        return stack.push(call(SET, []));
      case Op.FROZENSET:
        return stack.push(call(FROZENSET, stack.splice(this.#popMark())));
      case Op.SETITEM:
        return this.#setItems(this.#below(2));
      case Op.APPEND:
        return this.#append(this.#below(1));
      case Op.APPENDS:
      case Op.ADDITEMS:
        return this.#append(this.#popMark());
      case Op.GLOBAL: {
        const [module, name] = bytes.toString("utf8", at + 1, end).split("\n");
        return stack.push(modernGlobal(module, name));
      }
      case Op.STACK_GLOBAL: {
        const [module, name] = stack.splice(this.#below(2));
        if (typeof module !== "string" || typeof name !== "string")
          throw this.#malformed("a global's name is not text");
        return stack.push(modernGlobal(module, name));
      }
      case Op.NEWOBJ_EX: {
        const keywords = this.#pop();
        if (!(keywords instanceof Map)) throw this.#malformed("keyword arguments are not a dict");
        const args = this.#popArguments();
        return stack.push(Object.assign(new PyObject("new", this.#pop(), args), { keywords }));
      }
      case Op.BINPERSID: {
        const id = this.#pop();
        return stack.push(this.#hooks.persistent?.(id) ?? new PyPersistentId(id));
      }
      case Op.POP:
        return this.#marks.at(-1) === stack.length ? this.#marks.pop() : this.#pop();
      case Op.POP_MARK:
        return stack.splice(this.#popMark());
      case Op.DUP:
        this.#expansion.share(stack[this.#below(1)]).repeats++;
        return stack.push(stack[this.#below(1)]);
      default:
        // PROTO and FRAME say nothing that we need.
        return undefined;
    }
  }

  #reduce(): void {
    const args = this.#popArguments();
    const callable = this.#pop();
    const known =
      callable instanceof PyGlobal
        ? (this.#hooks.call?.(callable, args) ?? builtin(callable, args, this.#expansion))
        : undefined;
    this.#stack.push(known ?? new PyObject("call", callable, args));
  }

  #create(): void {
    const args = this.#popArguments();
    const type = this.#pop();
    const fields = type instanceof PyGlobal ? this.#hooks.compact?.(type) : undefined;
    if (fields) {
      this.#compactFields = fields;
      this.#compacted = fields.map(() => null);
    }
    this.#stack.push(fields ? (this.#compacted as PyValue[]) : new PyObject("new", type, args));
  }

  #isFilling(value: PyValue | undefined): value is PyValue[] {
    return value === this.#compacted && value !== undefined;
  }

  #build(): void {
    const state = this.#pop();
    const object = this.#stack[this.#below(1)];
    if (object instanceof PyObject) object.state = state;
    else if (object === state && this.#isFilling(object)) this.#compacted = undefined;
    else throw this.#malformed("state is given to something that is not an object");
  }

  #setItems(from: number): void {
    const stack = this.#stack;
    const target = stack[from - 1];
    if ((stack.length - from) % 2 !== 0) throw this.#malformed("a key has no value");
    if (this.#isFilling(target)) {
      for (let index = from; index < stack.length; index += 2) {
        const field = this.#compactFields.indexOf(stack[index] as string);
        if (field >= 0) target[field] = stack[index + 1];
      }
    } else {
      if (target instanceof PyObject) target.entries ??= new Map();
      const entries = target instanceof PyObject ? (target.entries as PyDict) : target;
      if (!(entries instanceof Map)) throw this.#malformed("entries have no dict to go in");
      for (let index = from; index < stack.length; index += 2) entries.set(stack[index], stack[index + 1]);
    }
    while (stack.length > from) stack.pop();
  }

  #append(from: number): void {
    const owner = this.#stack[from - 1];
    if (owner instanceof PyObject && owner.type !== SET.path) owner.items ??= [];
    const target = owner instanceof PyObject ? (owner.items ?? owner.args[0]) : owner;
    if (!Array.isArray(target)) throw this.#malformed("items have no list to go in");
    for (const item of this.#stack.splice(from)) target.push(item);
  }

  #remember(slot: number): void {
    if (slot >= this.#fetched.length || this.#fetched[slot] !== 1) return;
    this.#memo.set(slot, this.#expansion.share(this.#stack[this.#below(1)]));
  }

  #recall(slot: number): PyValue {
    const shared = this.#memo.get(slot);
    if (!shared) throw this.#malformed(`memo slot ${slot} is empty`);
    shared.repeats++;
    return shared.value;
  }

  #pop(): PyValue {
    const value = this.#stack.pop();
    if (value === undefined) throw this.#malformed("the stack is empty");
    return value;
  }

  #popArguments(): PyValue[] {
    const args = this.#pop();
    if (!(args instanceof PyTuple)) throw this.#malformed("arguments are not a tuple");
    return args.items;
  }

  #popMark(): number {
    const mark = this.#marks.pop();
    if (mark === undefined || mark > this.#stack.length) throw this.#malformed("a mark is missing");
    return mark;
  }

  /** The stack index of the top `count` values. */
  #below(count: number): number {
    if (this.#stack.length < count) throw this.#malformed("the stack is empty");
    return this.#stack.length - count;
  }

  #malformed(reason: string): RestitchError {
    return new RestitchError("damaged", `the pickle is malformed at byte ${this.#at}: ${reason}`);
  }
}

/** The calls by which old protocols spell what later ones have opcodes for. */
function builtin({ path }: PyGlobal, args: PyValue[], expansion: Expansion): PyValue | undefined {
  const [first, second] = args;
  if (path === "_codecs.encode" && typeof first === "string" && second === "latin1") {
    expansion.spend(first.length);
    return Buffer.from(first, "latin1");
  }
  if (path === "builtins.bytes" && args.length === 0) return Buffer.alloc(0);
  if (path === "builtins.getattr" && first instanceof PyGlobal && typeof second === "string") {
    expansion.spend(first.name.length + second.length);
    return new PyGlobal(first.module, `${first.name}.${second}`);
  }
  if (path === "collections.OrderedDict" && Array.isArray(first)) {
    expansion.spend(16 * first.length);
    const pairs = first.map((pair) => itemsOf(pair) ?? []);
    if (pairs.some((pair) => pair.length !== 2)) return undefined;
    const ordered = call(new PyGlobal("collections", "OrderedDict"));
    ordered.entries = new Map(pairs as [PyValue, PyValue][]);
    return ordered;
  }
  return undefined;
}

/** Little-endian two's complement. */
function decodeInteger(bytes: Buffer): number | bigint {
  if (bytes.length <= 6) return bytes.length === 0 ? 0 : bytes.readIntLE(0, bytes.length);
  if (bytes.length > MAX_INTEGER_BYTES)
    throw overLimit(`an integer in the pickle is over ${MAX_INTEGER_BYTES} bytes long`);
  const value = BigInt.asIntN(8 * bytes.length, BigInt(`0x${Buffer.from(bytes).reverse().toString("hex")}`));
  return Number.isSafeInteger(Number(value)) ? Number(value) : value;
}
