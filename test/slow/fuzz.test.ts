import { expect, test } from "vitest";
import { trialsIn } from "../fuzz/trial.ts";
import { scratch } from "../support/scratch.ts";

test.each([/./, /orbax|nemo-1|torch-checkpointing/])(
  "damaged fixtures that match %s are read, or refused with our own error",
  async (only) => {
    const trial = trialsIn(scratch(), only);
    const counts = { accepted: 0, refused: 0 };
    for (let seed = 0; seed < 100; seed++) counts[await trial(seed)]++;
    // Damage that was always noticed at once, or never, would not be reaching the readers.
    expect(Math.min(counts.accepted, counts.refused)).toBeGreaterThan(10);
  },
);
