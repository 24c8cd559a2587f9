import { afterEach, expect, test, vi } from "vitest";
import { initProcessGroup } from "../../src/comm/init.ts";
import { detectLauncher, mpiLauncher } from "../../src/comm/launcher.ts";

const torchrun = { RANK: "1", WORLD_SIZE: "2" };
const openMpi = { OMPI_COMM_WORLD_RANK: "2", OMPI_COMM_WORLD_SIZE: "3" };
const mpich = { PMI_RANK: "3", PMI_SIZE: "4" };
const srun = { SLURM_PROCID: "4", SLURM_STEP_NUM_TASKS: "5" };
const pals = { PALS_RANKID: "6" };
const pmix = { PMIX_RANK: "7" };
const kubernetes = { JOB_COMPLETION_INDEX: "5" };

afterEach(() => vi.unstubAllEnvs());

test.each([
  ["torchrun", 1, 2, { ...torchrun, ...openMpi, ...srun, ...kubernetes }],
  ["Open MPI", 2, 3, { ...openMpi, ...mpich, ...srun, RANK: "0" }],
  ["MPICH", 3, 4, { ...mpich, ...srun }],
  ["srun", 4, 5, { ...srun, ...kubernetes }],
  ["PALS", 6, undefined, { ...pals, ...pmix, ...kubernetes }],
  ["PMIx", 7, undefined, pmix],
  ["Open MPI", 2, 3, { ...openMpi, ...pmix }],
  ["Kubernetes", 5, 6, { ...kubernetes, WORLD_SIZE: "6" }],
  ["Kubernetes", 5, undefined, kubernetes],
])("the innermost launcher is %s, at rank %i of %s", (name, rank, worldSize, env) => {
  expect(detectLauncher(env)).toEqual({ name, rank, worldSize });
});

test.each([{}, { SLURM_PROCID: "0", SLURM_NTASKS: "8" }, { RANK: "", WORLD_SIZE: "1" }])("%o is no launcher", (env) => {
  expect(detectLauncher(env)).toBeUndefined();
});

test("the caller supplies a world size that the launcher lacks", () => {
  expect(detectLauncher(kubernetes, 8)).toEqual({ name: "Kubernetes", rank: 5, worldSize: 8 });
  expect(detectLauncher(pals, 8)).toEqual({ name: "PALS", rank: 6, worldSize: 8 });
});

test.each([
  [{ RANK: "x", WORLD_SIZE: "2" }, undefined, 'RANK must be a whole number, not "x"'],
  [{ RANK: "2", WORLD_SIZE: "2" }, undefined, "not below the world size of 2"],
  [{ WORLD_SIZE: "2" }, undefined, "no launcher says which rank"],
  [kubernetes, 5, "not below the world size of 5"],
  [torchrun, 3, "WORLD_SIZE is 2"],
])("refuses %o with world size %s", (env, worldSize, message) => {
  expect(() => detectLauncher(env, worldSize)).toThrow(message);
});

test("an outer launcher gives MPI only if it started the same ranks", () => {
  const find = (env) => mpiLauncher(detectLauncher(env), env)?.name;
  expect(find({ ...openMpi, RANK: "2", WORLD_SIZE: "3" })).toBe("Open MPI");
  expect(find({ ...pals, RANK: "6", WORLD_SIZE: "8" })).toBe("PALS");
  expect(find(pmix)).toBe("PMIx");
  expect(find({ ...pals, ...torchrun })).toBeUndefined();
  expect(find({ ...srun, ...torchrun })).toBeUndefined();
});

function launchedWith(env) {
  for (const name of Object.keys({ ...torchrun, ...openMpi, ...mpich, ...srun, ...kubernetes })) {
    vi.stubEnv(name, env[name]);
  }
  return initProcessGroup();
}

test.each([{}, { RANK: "0", WORLD_SIZE: "1" }])("under %o the group has one rank", async (env) => {
  await using group = await launchedWith(env);
  expect([group.rank, group.size, await group.allGather("a")]).toEqual([0, 1, ["a"]]);
});

test.each([torchrun, kubernetes])("under %o there is no silent group of one", async (env) => {
  await expect(launchedWith(env)).rejects.toMatchObject({ code: "unsupported", hint: expect.stringMatching("mpirun") });
});
