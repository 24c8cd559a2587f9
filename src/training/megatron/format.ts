// Megatron's `torch` format, as a Checkpointer uses it.
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { BufferPool } from "../save/pool.ts";
import { ReplicaComparer } from "../save/replicas.ts";
import type { StepFormat } from "../step-format.ts";
import { Grid, type Parallelism } from "./grid.ts";
import { loadRank } from "./load.ts";
import { openRankFolders } from "./open-step.ts";
import { captureRank, type SaveContext } from "./save.ts";

export function megatronTorchFormat(parallelism: Parallelism, job: Pick<ProcessGroup, "rank" | "size">): StepFormat {
  const grid = new Grid(parallelism, job);
  const pool = new BufferPool();
  const replicas = new ReplicaComparer();
  let loaded: ReadonlyMap<string, PyValue> = new Map();
  /** Split from the checkpointer's own group, so that the job's stay free during a background save. */
  let sharers: SaveContext["sharers"] | undefined;
  return {
    open: openRankFolders,
    async capture(group, state, iteration, copy) {
      sharers ??= { dense: await group.split(grid.place()), expert: await group.split(grid.place(true)) };
      const step = await captureRank(state, iteration, {
        group,
        grid,
        sharers,
        loaded,
        replicas,
        pool: copy ? pool : undefined,
      });
      return () => step;
    },
    async load(group, place, state, options) {
      const outcome = await loadRank(group, grid, place, state, options);
      loaded = outcome.loaded;
      return outcome.result;
    },
    async close() {
      pool.release();
      for (const group of Object.values(sharers ?? {})) await group.close();
    },
  };
}
