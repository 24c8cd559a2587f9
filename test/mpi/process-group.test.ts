import { describe, expect, test } from "vitest";
import { CASES, RANKS } from "../comm/conformance.ts";
import { FAMILIES, mpirun, optionsFor } from "./launch.ts";

const CONFORMANCE = new URL("jobs/conformance.ts", import.meta.url);
const LIFECYCLE = new URL("jobs/lifecycle.ts", import.meta.url);

const TCP_ONLY = {
  "Open MPI": { OMPI_MCA_btl: "self,tcp" },
  MPICH: { UCX_TLS: "tcp,self", MPIR_CVAR_NOLOCAL: "1" },
};

const runJob = (family, job, env) => mpirun(family, 2, LIFECYCLE, { args: [job], env });

async function expectConformance(family, env) {
  const { status, lines, stderr } = await mpirun(family, RANKS, CONFORMANCE, { env });
  expect(lines, stderr).toEqual(Object.keys(CASES).map((name) => ({ name, outcomes: Array(RANKS).fill("passed") })));
  expect(status, stderr).toBe(0);
}

function expectFailure({ status, lines }) {
  expect(status).not.toBe(0);
  expect(lines).toEqual([]);
}

describe.each(FAMILIES)("%s", (family) => {
  const options = optionsFor(family);

  test("passes the conformance suite", options, () => expectConformance(family));

  test("passes the conformance suite over TCP", options, () => expectConformance(family, TCP_ONLY[family]));

  test("a job that never closes its group ends well, cannot join twice, and keeps its traps", options, async () => {
    const { status, lines, stderr } = await runJob(family, "unclosed");
    expect(lines, stderr).toEqual([{ all: Array(2).fill({ again: "invalid", trap: "RuntimeError" }) }]);
    expect(status, stderr).toBe(0);
  });

  test("a rank that throws fails the job, and its error is shown", options, async () => {
    const result = await runJob(family, "throws");
    expectFailure(result);
    expect(result.stderr).toContain("rank 1 has a bug");
  });

  test("a rank that exits with 0 fails the job", options, async () => expectFailure(await runJob(family, "exits")));

  test("a silent rank fails the job with a timeout", options, async () => {
    const result = await runJob(family, "silent");
    expectFailure(result);
    expect(result.stderr).toMatch(/allGather timed out after 2 s, with rank 0 waiting for rank 1/);
  });
});

test("a killed rank fails the job", async () => expectFailure(await runJob("Open MPI", "killed")));

test("a buffer may be longer than MPI can count", async () => {
  const { lines, stderr } = await runJob("Open MPI", "huge");
  expect(lines, stderr).toEqual([{ marks: [1, 2, 3, 4, 5] }]);
});

test.each([
  ["libmpich.so.12", "Open MPI started 2 ranks, but this MPICH library sees 1"],
  ["libabsent.so", "could not load an MPI library"],
])("%s under Open MPI's launcher is refused", optionsFor("MPICH"), async (library, message) => {
  const result = await runJob("Open MPI", "throws", { RESTITCH_MPI_LIBRARY: library, UCX_NET_DEVICES: "lo" });
  expectFailure(result);
  expect(result.stderr).toContain(message);
});
