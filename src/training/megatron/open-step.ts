// Opens a step of rank folders as it is stored. The logical view would need a rule for each parameter.
import { RestitchError } from "../../errors.ts";
import { Args } from "../../formats/megatron/args.ts";
import { DISTRIB_OPTIM_FILE } from "../../formats/megatron/distrib-optim.ts";
import { MODEL_FILE } from "../../formats/megatron/files.ts";
import { layerWiseFileName } from "../../formats/megatron/indexed-optim.ts";
import { allRanks, rankFolderName } from "../../formats/megatron/ranks.ts";
import { openSnapshot } from "../../formats/open.ts";
import type { Snapshot } from "../../state/snapshot.ts";

/** Throws if a file that its `args` imply is absent. */
export const openRankFolders: typeof openSnapshot = async (place, options) => {
  const snapshot = await openSnapshot(place, { ...options, raw: true });
  assertNoFileMissing(snapshot);
  return snapshot;
};

function assertNoFileMissing({ entries, origin }: Snapshot): void {
  const present = new Set(entries.map(({ path: [folder, file] }) => `${folder}/${file}.pt`));
  const inModelFiles = entries.filter(({ path }) => `${path[1]}.pt` === MODEL_FILE);
  const argsOf = new Map(
    inModelFiles.filter(({ path }) => path[2] === "args").map((it) => [it.path[0], new Args(it.value)]),
  );
  const withOptimizer = new Set(
    inModelFiles.filter(({ path }) => path[2] === "optimizer" && path.length > 3).map(({ path }) => path[0]),
  );
  const [first] = argsOf.values();
  if (first?.get("tensor_model_parallel_size") === undefined) return;
  const { degrees } = first;
  for (const rank of allRanks(degrees)) {
    const folder = rankFolderName(rank, degrees);
    const args = withOptimizer.has(folder) ? argsOf.get(folder) : undefined;
    const side = args?.isLayerWise
      ? layerWiseFileName(rank.dp)
      : args?.flag("use_distributed_optimizer") && DISTRIB_OPTIM_FILE;
    const missing = [MODEL_FILE, side].find((file) => file && !present.has(`${folder}/${file}`));
    if (!missing) continue;
    const isOverwritten = missing === layerWiseFileName(rank.dp) && (first.number("context_parallel_size") ?? 1) > 1;
    const hint = isOverwritten
      ? "Megatron's context-parallel ranks write over each other's layer-wise files"
      : undefined;
    throw new RestitchError("damaged", `it lacks ${folder}/${missing}`, { file: origin, hint });
  }
}
