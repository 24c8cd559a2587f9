import { RestitchError } from "../../errors.ts";
import { Channel } from "../channel.ts";
import { route } from "../collective.ts";
import { Endpoint, GRACE_MS } from "../endpoint.ts";
import { Group } from "../group.ts";
import type { Launcher } from "../launcher.ts";
import type { ProcessGroup } from "../process-group.ts";
import { bind } from "./binding.ts";
import { LIBRARY_HINT, loadLibrary } from "./library.ts";
import { MpiTransport } from "./transport.ts";

const LEAST_FINALIZE_TIME = 60_000;

let joined = false;

/** Starts MPI, and ties its end to the end of the returned group or of the process. */
export async function joinMpiJob(launcher: Launcher, timeout: number): Promise<ProcessGroup> {
  const transport = await connect(launcher);
  const endpoint = new Endpoint(transport, timeout);
  const world = Channel.ofJob(endpoint);
  const closing = Channel.ofJob(endpoint);

  const group = new Group(world, async () => {
    process.off("beforeExit", closeGroup);
    endpoint.leaveAll({ except: closing });
    const failed = world.broken || endpoint.sawTimeout;
    if (failed) closing.timeout = Math.min(timeout, GRACE_MS);
    try {
      // MPI_Finalize would wait for the other ranks too, but with no timeout, and without reading their messages.
      await closing.run("close", () => route(closing, []));
    } catch (error) {
      // The earlier failure says more, and under `await using` this one would hide it.
      if (failed) return;
      throw error;
    }
    await transport.finalize(Math.max(timeout, LEAST_FINALIZE_TIME));
    process.off("exit", failJob);
  });

  const closeGroup = (): Promise<void> => group.close();
  // MPICH reports success for a job in which a rank exits early with code 0, and srun lets the other ranks wait.
  function failJob(code: number): void {
    endpoint.abortAll(new RestitchError("io", `the process exited with code ${code} before the group was closed`));
    if (code === 0) process.exitCode = 1;
  }
  process.once("beforeExit", closeGroup).once("exit", failJob);
  return group;
}

async function connect(launcher: Launcher): Promise<MpiTransport> {
  const library = await loadLibrary(launcher);
  if (joined) {
    const hint = "Keep the group that initProcessGroup() returned, and use duplicate() for more";
    throw new RestitchError("invalid", "this process has already joined its MPI job", { hint });
  }
  joined = true;
  const mpi = bind(library);
  const { rank, size } = mpi.init();
  // Under the other family's launcher, a library starts without complaint and makes every process rank 0 of 1.
  // Where the launcher gives no size, a true job of one rank cannot be told from that, unless the user says so.
  const { name, worldSize } = launcher;
  if (worldSize === undefined ? size === 1 : size !== worldSize) {
    const started = worldSize === undefined ? `made this process rank ${launcher.rank}` : `started ${worldSize} ranks`;
    const reason = `${name} ${started}, but this ${library.family} library sees ${size}`;
    const hint = LIBRARY_HINT + (worldSize === undefined ? ", or RANK=0 and WORLD_SIZE=1 for a job of one rank" : "");
    throw new RestitchError("unsupported", reason, { file: library.file, hint });
  }
  return new MpiTransport(mpi, rank, size);
}
