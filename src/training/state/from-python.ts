// Stored Python values, put in the place of a job's own. Everything is read and checked first, and changed later.
import { entriesOf, itemsOf, type PyValue, reachableFrom } from "../../encodings/pickle/values.ts";
import { readBuffer } from "../../engine/read.ts";
import { keyName, namedValuesOf, setProperty, toPlain } from "../../state/plain.ts";
import { sameShape } from "../../tensor/box.ts";
import { type TensorData, tensorData } from "../../tensor/data.ts";
import { elementReader } from "../../tensor/elements.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { type Cell, isPlainObject, isStateful } from "./leaves.ts";
import { arrayDType, asShard, isTensorValue } from "./shard.ts";

const bytesOf = ({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array =>
  new Uint8Array(buffer, byteOffset, byteLength);

export class Restorer {
  /** Keys of the job's objects that the stored values lack. */
  readonly missing: string[] = [];
  readonly #changes: (() => unknown)[] = [];
  readonly #tensors = new Map<Tensor, TensorData>();

  /** Returns what the cell will hold. */
  async prepare(name: string, stored: PyValue, cell: Cell): Promise<unknown> {
    for (const tensor of reachableFrom(stored)) {
      if (!(tensor instanceof Tensor)) continue;
      this.#tensors.set(tensor, tensorData(tensor.dtype, tensor.shape, await readBuffer(name, tensor)));
    }
    const value = this.#restore(name, stored, cell.value);
    if (value !== cell.value) this.#changes.push(() => cell.assign(value));
    return value;
  }

  async apply(): Promise<void> {
    for (const change of this.#changes) await change();
  }

  /** `current` says which form the value takes. Objects, Maps and tensors that fit are kept, and filled. */
  #restore(name: string, stored: PyValue, current: unknown): unknown {
    if (isStateful(current)) {
      const state = this.#restore(name, stored, current.stateDict());
      this.#changes.push(() => current.loadStateDict(state as never));
      return current;
    }
    if (stored instanceof Tensor) return this.#restoreTensor(stored, current);
    const [items, entries] = [itemsOf(stored), namedValuesOf(stored)];
    if (items && Array.isArray(current)) {
      return items.map((item, index) => this.#restore(`${name}.${index}`, item, current[index]));
    }
    if (entriesOf(stored) && current instanceof Map) {
      const restored = Array.from(entries ?? [], ([key, item]) => {
        const plainKey = this.#plain(key);
        return [plainKey, this.#restore(`${name}.${keyName(key)}`, item, current.get(plainKey))];
      });
      this.#changes.push(() => {
        current.clear();
        for (const [key, item] of restored) current.set(key, item);
      });
      return current;
    }
    if (entries && isPlainObject(current) && !isTensorValue(current)) {
      const byName = new Map(Array.from(entries, ([key, item]) => [keyName(key), item]));
      for (const key of Object.keys(current)) if (!byName.has(key)) this.missing.push(`${name}.${key}`);
      for (const [key, item] of byName) {
        const value = this.#restore(`${name}.${key}`, item, Object.hasOwn(current, key) ? current[key] : undefined);
        this.#changes.push(() => setProperty(current, key, value));
      }
      return current;
    }
    if (typeof current === "bigint" && Number.isInteger(stored)) return BigInt(stored as number);
    return Buffer.isBuffer(current) && stored instanceof Uint8Array ? Buffer.from(stored) : this.#plain(stored);
  }

  #restoreTensor(stored: Tensor, current: unknown): unknown {
    const bytes = bytesOf((this.#tensors.get(stored) as TensorData).data);
    if (typeof current === "number" && stored.count === 1) return elementReader(stored.dtype, bytes)(0);
    const own = isTensorValue(current) ? asShard(current) : undefined;
    const part = own?.dtype === stored.dtype ? own.parts[0] : undefined;
    if (!part || !sameShape(part.size, stored.shape)) return this.#plain(stored);
    this.#changes.push(() => bytesOf(part.data).set(bytes));
    return current;
  }

  #plain(stored: PyValue): unknown {
    return toPlain(stored, (tensor) => {
      const read = this.#tensors.get(tensor) as TensorData;
      return read.shape.length === 1 && arrayDType(read.data) === read.dtype ? read.data : read;
    });
  }
}
