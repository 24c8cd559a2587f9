// Drives kernels/records/, which reads the records of chunks and items from a pickle, and takes them into columns.
import { decodeText } from "../../encodings/pickle/spelling.ts";
import { NO_ID, Records, type Run } from "./columns.ts";
import { WASM_BASE64 } from "./records.generated.ts";

/** Ids that are given out first, as the kernel expects: the fields of records, which are texts, `None` and the classes. */
const FIELDS = ["offsets", "sizes", "fqn", "offset", "index", "relative_path", "length", "transform_descriptors"];
const [SIZE, CHUNK, ITEM_KEY, ITEM_PLACE] = [2, 3, 4, 5].map((at) => FIELDS.length + at);
const RECORD_CLASSES = new Map([
  ["ChunkStorageMetadata", CHUNK],
  ["MetadataIndex", ITEM_KEY],
  ["_StorageInfo", ITEM_PLACE],
]);
const MAX_TEXT_BYTES = 255;

/** What kernels/records/index.ts exports. */
interface Kernel extends Record<"ROWS" | "LENGTHS" | "MAX_ROWS", { value: number }> {
  memory: { buffer: ArrayBuffer };
  openWindow(length: number): number;
  fillSlot(id: number, isText: boolean): void;
  idInSlot(slot: number): number;
  slotCount(): number;
  readRun(from: number, limit: number): number;
  rowCount(): number;
  runEnd(): number;
}

/** TypeScript declares this only together with the DOM. */
declare const WebAssembly: {
  Module: new (bytes: Uint8Array) => object;
  Instance: new (module: object, imports: object) => { exports: Kernel };
};

let compiled: object | undefined;

export class RecordReader {
  readonly records = new Records();
  readonly #kernel: Kernel;
  readonly #columnsAt: number[];
  #window: Buffer = Buffer.alloc(0);

  /** Throws where WebAssembly or its memory cannot be had. */
  constructor() {
    const { ids } = this.records;
    for (const field of FIELDS) ids.ofText(field);
    while (ids.values.length <= ITEM_PLACE) ids.add(null);
    compiled ??= new WebAssembly.Module(Buffer.from(WASM_BASE64, "base64"));
    const idOfText = (start: number, end: number): number => this.idOfText(start, end);
    const idOfShape = (axes: number): number =>
      ids.ofShape(Array.from(new Float64Array(this.#kernel.memory.buffer, this.#kernel.LENGTHS.value, axes)));
    this.#kernel = new WebAssembly.Instance(compiled, { index: { idOfText, idOfShape } }).exports;
    const { ROWS, MAX_ROWS } = this.#kernel;
    this.#columnsAt = this.records.items.all.map((_, index) => ROWS.value + 8 * MAX_ROWS.value * index);
  }

  /** How many memo slots have been filled. */
  get slots(): number {
    return this.#kernel.slotCount();
  }

  open(window: Buffer): void {
    const at = this.#kernel.openWindow(window.length);
    new Uint8Array(this.#kernel.memory.buffer).set(window, at);
    this.#window = window;
  }

  /** Reads some of the chunks, or of the items, that begin at `at` and before `limit`, if any does. */
  read(at: number, limit: number): (Run & { end: number }) | undefined {
    const kernel = this.#kernel;
    const type = kernel.readRun(at, limit);
    if (type === NO_ID) return undefined;
    const [kind, count] = [type === CHUNK ? "chunks" : "items", kernel.rowCount()] as const;
    const columns = this.records[kind].all;
    const first = columns[0].length;
    for (const [index, column] of columns.entries()) column.append(kernel.memory.buffer, this.#columnsAt[index], count);
    return { kind, first, count, end: kernel.runEnd() };
  }

  /** Notes the value of the next slot. */
  fillSlot(id: number): void {
    this.#kernel.fillSlot(id, typeof this.records.ids.values[id] === "string");
  }

  recall(slot: number): number {
    return this.#kernel.idInSlot(slot);
  }

  idOfText(start: number, end: number): number {
    return end - start > MAX_TEXT_BYTES ? NO_ID : this.records.ids.ofText(decodeText(this.#window, start, end));
  }

  idOfClass(module: unknown, name: unknown): number {
    if (typeof module !== "string" || typeof name !== "string") return NO_ID;
    return module === "torch" && name === "Size" ? SIZE : (RECORD_CLASSES.get(name) ?? NO_ID);
  }
}
