import { createHash } from "node:crypto";
import type { ByteSource, Source } from "../tensor/source.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { bytesReadBy, isSlot, type Plan } from "./plan.ts";

/** A hash that two runs share only if they would write the same files from the same, unchanged sources. */
export function fingerprint(plan: Plan): string {
  const hash = createHash("sha256");
  const numbers: number[] = [];
  const words = new Map<string | ByteSource, number>();
  const addWord = (word: string | ByteSource): void => {
    let number = words.get(word);
    if (number === undefined) {
      number = words.size;
      words.set(word, number);
      hash.update(JSON.stringify(typeof word === "string" ? word : [word.name, word.size, word.version]));
      if (typeof word !== "string") addContent(word);
    }
    numbers.push(number);
  };
  const addContent = ({ inputs, address, size }: ByteSource): void => {
    inputs?.forEach(addTensor);
    // Bytes in memory have no version, unless they follow from inputs.
    if (!inputs && address && "buffer" in address)
      hash.update(new Uint8Array(address.buffer, address.byteOffset, size));
  };
  const addSource = (source: Source): void => {
    addWord(source.dtype);
    if (source.kind === "converted") {
      addWord(source.conversion);
      addSource(source.from);
    } else if ("bytes" in source) {
      addWord(source.bytes);
      numbers.push(source.position);
    }
  };
  const addTensor = ({ shape, pieces }: Tensor): void => {
    numbers.push(shape.length, ...shape, pieces.length);
    for (const { offset, size, source, start, strides } of pieces) {
      for (let axis = 0; axis < shape.length; axis++) numbers.push(offset[axis], size[axis], strides[axis]);
      numbers.push(start);
      addSource(source);
    }
    hash.update(new Float64Array(numbers.splice(0)));
  };
  for (const { name, size, segments } of plan) {
    hash.update(JSON.stringify([name, size]));
    for (const segment of segments) {
      if (segment instanceof Uint8Array) hash.update(segment);
      else if (isSlot(segment)) addTensor(segment.tensor);
      else hash.update(segment.render(() => 0));
    }
  }
  return hash.digest("hex").slice(0, 16);
}

/**
 * The latest change time of the local files that a plan reads. It shows a source that was replaced by one of the same
 * size and modification time, which the fingerprint does not.
 */
export function lastChange(plan: Plan): number {
  const timeOf = ({ address }: ByteSource): number => (address && "stamp" in address && address.stamp?.changed) || 0;
  return bytesReadBy(plan).reduce((latest, bytes) => Math.max(latest, timeOf(bytes)), 0);
}
