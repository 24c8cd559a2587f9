import { expect, test } from "vitest";
import { scratch } from "../support/scratch.ts";
import { FAMILIES, mpirun, optionsFor } from "./launch.ts";

const JOB = new URL("jobs/megatron.ts", import.meta.url);

for (const family of FAMILIES) {
  test(
    `a distributed optimizer is gathered from 3 ranks and scattered to 2 under ${family}`,
    optionsFor(family),
    async () => {
      const args = [scratch()];
      for (const [iteration, ranks] of [3, 2].entries()) {
        const { status, lines, stderr } = await mpirun(family, ranks, JOB, { args });
        expect([status, lines], stderr).toEqual([0, [{ iteration, wrong: Array(ranks).fill(0) }]]);
      }
    },
  );
}
