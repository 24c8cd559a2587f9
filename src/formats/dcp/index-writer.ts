// Pickles an index record by record. As Python values, the records of one chunk would take kilobytes.
import { Op } from "../../encodings/pickle/opcodes.ts";
import { call, instance, type PyDict, PyGlobal, PyTuple, type PyValue } from "../../encodings/pickle/values.ts";
import { PickleWriter } from "../../encodings/pickle/write.ts";
import type { Shape } from "../../tensor/box.ts";
import { dtypeGlobal } from "../torch/tensors.ts";
import type { IndexEntry, ItemPlace } from "./index-file.ts";

const metadataClass = (name: string): PyGlobal => new PyGlobal("torch.distributed.checkpoint.metadata", name);
const [CHUNK, ITEM_KEY] = [metadataClass("ChunkStorageMetadata"), metadataClass("MetadataIndex")];
const STORAGE_INFO = new PyGlobal("torch.distributed.checkpoint.filesystem", "_StorageInfo");
const SIZE = new PyGlobal("torch", "Size");

/** The one form that every torch from 2.1 on loads. */
export function pickleIndex(entries: readonly IndexEntry[], extras: PyDict = new Map()): Buffer {
  const out = new IndexWriter();
  out.emit(Op.PROTO, 2, 1);
  out.instance(metadataClass("Metadata"), () => {
    out.value("state_dict_metadata");
    const offsetSlots: number[][] = [];
    out.dict(() => {
      for (const entry of entries) offsetSlots.push(out.description(entry));
    });
    const paths = entries.map(({ name, path }) => [name, new PyTuple(path?.length ? [...path] : [name])] as const);
    out.field("planner_data", new Map(paths));
    out.value("storage_data");
    out.dict(() => {
      for (const [at, entry] of entries.entries()) {
        if (entry.kind === "object") out.item(entry.name, entry.place);
        else
          for (const [index, { place }] of entry.chunks.slice().entries())
            out.item(entry.name, place, offsetSlots[at][index], index);
      }
    });
    for (const [name, value] of extras) out.field(name, value);
  });
  out.emit(Op.STOP);
  return out.written;
}

class IndexWriter extends PickleWriter {
  /** Gives the memo slots of its chunks' offsets, which their items share. */
  description(entry: IndexEntry): number[] {
    const slots: number[] = [];
    this.value(entry.name);
    if (entry.kind === "object") {
      this.value(instance(metadataClass("BytesStorageMetadata")));
      return slots;
    }
    this.instance(metadataClass("TensorStorageMetadata"), () => {
      this.field("properties", call(metadataClass("TensorProperties"), dtypeGlobal(entry.dtype)));
      this.#size("size", entry.shape);
      this.value("chunks");
      this.#filled(Op.EMPTY_LIST, Op.APPENDS, () => {
        for (const { offset, size } of entry.chunks.slice()) {
          this.instance(CHUNK, () => {
            slots.push(this.#size("offsets", offset));
            this.#size("sizes", size);
          });
        }
      });
    });
    return slots;
  }

  item(name: string, place: ItemPlace | undefined, offsetSlot?: number, index = 0): void {
    if (!place) return;
    this.instance(ITEM_KEY, () => {
      this.field("fqn", name);
      if (offsetSlot === undefined) return;
      this.value("offset");
      this.recall(offsetSlot);
      this.field("index", index);
    });
    this.instance(STORAGE_INFO, () => {
      this.field("relative_path", place.file);
      this.field("offset", place.position);
      this.field("length", place.length);
    });
  }

  field(name: PyValue, value: PyValue): void {
    this.value(name);
    this.value(value);
  }

  instance(type: PyGlobal, writeFields: () => void): void {
    this.value(type);
    this.emit(Op.EMPTY_TUPLE);
    this.emit(Op.NEWOBJ);
    this.put();
    this.dict(writeFields);
    this.emit(Op.BUILD);
  }

  dict(writeEntries: () => void): void {
    this.#filled(Op.EMPTY_DICT, Op.SETITEMS, writeEntries);
  }

  #filled(empty: number, fill: number, writeContent: () => void): void {
    this.emit(empty);
    this.put();
    this.marked(writeContent, fill);
  }

  /** Gives its memo slot. */
  #size(field: string, shape: Shape): number {
    this.field(field, SIZE);
    this.value(new PyTuple([...shape]));
    this.emit(Op.TUPLE1);
    this.emit(Op.REDUCE);
    return this.put();
  }
}
