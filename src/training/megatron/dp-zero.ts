// One distributed optimizer's gather to its rank 0 and scatter back, through a file of its own.

import { randomBytes } from "node:crypto";
import type { PyValue } from "../../encodings/pickle/values.ts";
import type { Resources } from "../../engine/budget.ts";
import { execute } from "../../engine/execute.ts";
import { planFiles } from "../../engine/plan.ts";
import { errorsAbout, RestitchError, withDetails } from "../../errors.ts";
import { parseDistribOptim } from "../../formats/megatron/distrib-optim.ts";
import { MODEL_FILE } from "../../formats/megatron/files.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { torchArchive } from "../../formats/torch/write.ts";
import { locate } from "../../storage/locate.ts";
import { Staging } from "../../storage/staging/staging.ts";
import { withChecksums } from "../load/checksums.ts";
import { agreeOnRoot, onRoot } from "../root.ts";
import { digest } from "../save/capture.ts";
import { planDelivery } from "./deliver.ts";
import { flatLayoutOf, gatherBuffers, nameFlatState } from "./flat-file.ts";
import type { FlatState } from "./flat-state.ts";
import { type NamedState, proveNames } from "./naming.ts";
import { RemoteMemory, whileServing } from "./remote-memory.ts";

export async function gatherToFile(optimizer: FlatState, path: string, options: Resources): Promise<void> {
  const { group } = optimizer.options;
  await agreeOnRoot(group, "comparing the ranks' buckets", digest(flatLayoutOf(optimizer)), (all) => {
    const odd = all.findIndex((layout) => layout !== all[0]);
    if (odd >= 0) throw new RestitchError("invalid", `ranks 0 and ${odd} differ in their parameters or options`);
  });
  const remote = new RemoteMemory(group);
  const entry = gatherBuffers(optimizer, remote, (array) => array);
  // Sharing the outcome afterwards keeps the group usable if the write fails.
  const [outcome] = await Promise.allSettled([
    whileServing([remote], async () => entry && writeAtomically(path, entry, options)),
  ]);
  await group.collectively("gathering the optimizer state", () => {
    if (outcome.status === "rejected") throw withDetails(outcome.reason, { file: path });
  });
}

async function writeAtomically(path: string, value: PyValue, options: Resources): Promise<void> {
  const target = await locate(path);
  if (await target.isFolder()) throw new RestitchError("exists", "it is a folder, and not a file");
  const plan = planFiles([{ name: target.name, segments: torchArchive(value, () => target.name) }]);
  const staging = await Staging.begin(target, { kind: "file", sync: true, key: randomBytes(6).toString("hex") });
  try {
    await execute(plan, (file) => staging.create(file), options);
    await staging.commit(plan);
  } catch (error) {
    await staging.discard();
    throw error;
  }
}

export async function scatterFromFile(
  optimizer: FlatState,
  path: string,
  resources: Resources,
): Promise<{ warnings: string[] }> {
  const { group, states: types } = optimizer.options;
  const options = { ...resources, origin: path };
  const read = await onRoot(group, "reading the optimizer state", () =>
    errorsAbout({ file: path }, () => readNamed(optimizer, options)),
  );
  const owned = optimizer.owned.map((range) => ({ ...range, types }));
  const { move, unused } = await planDelivery(group, { found: read?.found ?? [], owned, placeOf: () => "" }, options);
  await withChecksums(group, options, (reading) => move.run(reading));
  const leftOver = unused.length > 0 ? [`${unused.length} stored states, such as ${unused[0]}, were not used`] : [];
  return { warnings: [...(await group.broadcast(read?.warnings)), ...leftOver] };
}

async function readNamed(
  optimizer: FlatState,
  options: Resources & { origin: string },
): Promise<{ found: NamedState[]; warnings: string[] }> {
  const file = await locate(options.origin);
  const chain = parseDistribOptim(await readTorchFile(await file.open()));
  const buffers = chain.at(optimizer.parameters[0]?.expertParallel ? -1 : 0);
  if (!buffers) throw new RestitchError("not-found", "another rank's file holds this optimizer's state");
  const found = nameFlatState(buffers, optimizer);
  const beside = file.parent.child(MODEL_FILE);
  const needsModel = found.some(({ inferred }) => inferred) && (await beside.stat());
  const modelFile = needsModel ? await readTorchFile(await beside.open()) : undefined;
  return { found, warnings: await proveNames(found, modelFile, options) };
}
