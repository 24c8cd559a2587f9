import fc from "fast-check";
import { expect, test } from "vitest";
import { intersect } from "../../src/tensor/box.ts";
import { overlaps } from "../../src/tensor/overlaps.ts";

test("overlaps with shards of one axis are those that trying all pairs finds", () => {
  const pair = fc.tuple(fc.nat(20), fc.nat(20));
  const boxes = fc.array(fc.record({ offset: pair, size: pair }), { minLength: 9 });
  const cuts = fc.array(fc.record({ gap: fc.nat(1), length: fc.nat(3) }), { minLength: 9 });
  const property = fc.property(boxes, cuts, fc.nat(1), (boxes, cuts, axis) => {
    let end = 0;
    const slabs = cuts.map(({ gap, length }) => {
      end += gap + length;
      return { offset: [5, 5].with(axis, end - length), size: [8, 8].with(axis, length) };
    });
    slabs.reverse();
    const all = boxes.flatMap((a) => slabs.map((b) => [a, b, intersect(a, b)])).filter(([, , shared]) => shared);
    const sorted = (pairs) => pairs.map((each) => JSON.stringify(each)).sort();
    expect(sorted(overlaps(boxes, slabs))).toEqual(sorted(all));
  });
  fc.assert(property, { seed: 2, numRuns: 100 });
});
