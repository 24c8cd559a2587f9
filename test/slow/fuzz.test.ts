import { expect, test } from "vitest";
import { trialsIn } from "../fuzz/trial.ts";
import { scratch } from "../support/scratch.ts";

test("damaged fixtures are read, or refused with our own error", async () => {
  const trial = trialsIn(scratch());
  const counts = { accepted: 0, refused: 0 };
  for (let seed = 0; seed < 100; seed++) counts[await trial(seed)]++;
  // Damage that was always noticed at once, or never, would not be reaching the readers.
  expect(Math.min(counts.accepted, counts.refused)).toBeGreaterThan(10);
});
