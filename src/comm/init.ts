import { RestitchError } from "../errors.ts";
import { timeoutOf } from "./endpoint.ts";
import { detectLauncher, mpiLauncher } from "./launcher.ts";
import { singleRank } from "./local.ts";
import type { ProcessGroup, ProcessGroupOptions } from "./process-group.ts";

/**
 * Joins the job that this process is a part of: over MPI under `mpirun` or `srun`, and otherwise as the only rank.
 * It throws under a launcher that starts several ranks but gives no MPI, such as `torchrun`. A process can join an
 * MPI job only once.
 */
export async function initProcessGroup(options: ProcessGroupOptions = {}): Promise<ProcessGroup> {
  const innermost = detectLauncher();
  if (!innermost || innermost.worldSize === 1) return singleRank(options);
  const launcher = mpiLauncher(innermost);
  if (!launcher) {
    const { name, rank, worldSize = "several" } = innermost;
    const reason = `${name}'s variables make this process rank ${rank} of ${worldSize}, with no MPI to reach the others`;
    const hint = "Start the job with mpirun or srun, or use runRanks() for ranks inside one process";
    throw new RestitchError("unsupported", reason, { hint });
  }
  const { joinMpiJob } = await import("./mpi/job.ts");
  return joinMpiJob(launcher, timeoutOf(options));
}
