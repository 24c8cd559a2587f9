import { RestitchError } from "../errors.ts";

type Environment = Readonly<Record<string, string | undefined>>;

/** What the program that started this process says about it. */
export interface Launcher {
  /** "torchrun" stands for anything that sets `RANK`. "MPICH" covers its relatives, and `srun --mpi=pmi2`. */
  name: "torchrun" | "Open MPI" | "MPICH" | "PALS" | "srun" | "PMIx" | "Kubernetes";
  rank: number;
  /** Unknown where the launcher does not say, as under PALS, PMIx or a Kubernetes Indexed Job. */
  worldSize: number | undefined;
}

interface Variables {
  name: Launcher["name"];
  rank: string;
  worldSize?: string;
}

/** Innermost first, since launchers nest. A row counts when all its variables are set. */
const VARIABLES: readonly Variables[] = [
  { name: "torchrun", rank: "RANK", worldSize: "WORLD_SIZE" },
  { name: "Open MPI", rank: "OMPI_COMM_WORLD_RANK", worldSize: "OMPI_COMM_WORLD_SIZE" },
  { name: "MPICH", rank: "PMI_RANK", worldSize: "PMI_SIZE" },
  { name: "PALS", rank: "PALS_RANKID" },
  // A batch script has SLURM_PROCID too, but only the tasks of srun have a step.
  { name: "srun", rank: "SLURM_PROCID", worldSize: "SLURM_STEP_NUM_TASKS" },
  { name: "PMIx", rank: "PMIX_RANK" },
  { name: "Kubernetes", rank: "JOB_COMPLETION_INDEX", worldSize: "WORLD_SIZE" },
  { name: "torchrun", rank: "RANK" },
  { name: "Kubernetes", rank: "JOB_COMPLETION_INDEX" },
];

/**
 * The innermost launcher of this process, if there is one. `worldSize` is the user's word, for a launcher that gives
 * none; it must not contradict one that does.
 */
export function detectLauncher(env: Environment = process.env, worldSize?: number): Launcher | undefined {
  const [variables] = present(env);
  if (!variables) {
    const claimed = worldSize ?? (env.WORLD_SIZE ? count(env, "WORLD_SIZE") : 1);
    if (claimed === 1) return undefined;
    throw new RestitchError("invalid", `the world size is ${claimed}, but no launcher says which rank this is`, {
      hint: "Set RANK, or start the job with mpirun, srun or torchrun",
    });
  }
  const launcher = read(env, variables);
  launcher.worldSize ??= worldSize;
  if (worldSize !== undefined && worldSize !== launcher.worldSize) {
    const reason = `a world size of ${worldSize} was given, but ${variables.worldSize} is ${launcher.worldSize}`;
    throw new RestitchError("invalid", reason);
  }
  if (launcher.worldSize !== undefined && launcher.rank >= launcher.worldSize) {
    const reason = `${variables.rank} is ${launcher.rank}, which is not below the world size of ${launcher.worldSize}`;
    throw new RestitchError("invalid", reason);
  }
  return launcher;
}

/** The launcher that can give MPI to the ranks of `innermost`. Job scripts often copy its numbers into `RANK`. */
export function mpiLauncher(innermost: Launcher, env: Environment = process.env): Launcher | undefined {
  const variables = present(env).find(({ name }) => name !== "torchrun" && name !== "Kubernetes");
  const launcher = variables && read(env, variables);
  const { rank, worldSize } = innermost;
  const isSame = launcher?.rank === rank && (launcher.worldSize ?? worldSize) === worldSize;
  return isSame ? { ...launcher, worldSize } : undefined;
}

function present(env: Environment): Variables[] {
  return VARIABLES.filter(({ rank, worldSize = rank }) => env[rank] && env[worldSize]);
}

function read(env: Environment, { name, rank, worldSize }: Variables): Launcher {
  return { name, rank: count(env, rank), worldSize: worldSize === undefined ? undefined : count(env, worldSize) };
}

function count(env: Environment, variable: string): number {
  const text = env[variable] ?? "";
  if (/^\d+$/.test(text)) return Number(text);
  throw new RestitchError("invalid", `${variable} must be a whole number, not ${JSON.stringify(text)}`);
}
