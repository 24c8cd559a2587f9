import { expect, test } from "vitest";
import { findAliases } from "../../src/state/aliases.ts";
import { tensorOver } from "../../src/tensor/tensor.ts";

/** Tensors of two rows or none, under their numbers, that count their reads. */
function stored(contents: number[][], shape = [2, 1]) {
  const counter = { reads: 0 };
  const tensors = contents.map((values, index) => {
    const read = async (into, position) => {
      counter.reads++;
      into.set(values.slice(position, position + into.length));
    };
    const bytes = { name: `file ${index}`, size: 2, read };
    return [
      String(index),
      tensorOver({ kind: "stored", dtype: "uint8", bytes, position: 0, length: 2 }, shape),
    ] as const;
  });
  return { tensors: new Map(tensors), counter };
}

test("the first of equal matrices owns the rest, and those that only begin alike are each read a few times", async () => {
  const distinct = Array.from({ length: 20 }, (_, index) => [0, index]);
  const { tensors, counter } = stored([...distinct, [0, 0], [0, 7], [0, 7], [1, 7]]);
  expect(Object.fromEntries(await findAliases(tensors, tensors))).toEqual({ 20: "0", 21: "7", 22: "7" });
  expect(counter.reads).toBeLessThanOrEqual(4 * tensors.size);
});

test("vectors are aliases only if they share their storage", async () => {
  const equal = [1, 1];
  const { tensors, counter } = stored([equal, equal], [2]);
  const suspects = new Map(
    [...stored([equal], [2]).tensors.values(), tensors.get("1")].map((it, at) => [`s${at}`, it]),
  );
  expect([...(await findAliases(suspects, tensors))]).toEqual([["s1", "1"]]);
  expect(counter.reads).toBe(0);
});
