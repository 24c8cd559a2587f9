// verl keeps an actor's `torch_dist` in `dist_ckpt/`, and since 0.9 one each in `model/`, `optimizer/` and `extra/`.
// Beside them are `transformer_config.json`, which gives the layout, and the model's config in `huggingface/`.

import { RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { isWeight } from "../../state/roles.ts";
import { sideFilesIn } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { readJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { huggingFaceReader } from "../huggingface/reader.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { Args } from "./args.ts";
import { VERL_CONFIG_FILE, VERL_FOLDER } from "./files.ts";
import { UNREAD_OPTIMIZER } from "./logical.ts";
import { withoutOptimizer } from "./modules.ts";
import { argsOf, type TrainerContext, withLeastDataParallelism } from "./transformer-config.ts";

export async function readVerlContext(folder: Place): Promise<TrainerContext | undefined> {
  if (folder.name !== VERL_FOLDER) return undefined;
  const { parent } = folder;
  const file = (parent.name === "model" ? parent.parent : parent).child(VERL_CONFIG_FILE);
  const modelFiles = await sideFilesIn(parent.child("huggingface"), isModelFile);
  if (!(await file.stat())) return { args: new Args(), modelFiles };
  const config = await readJsonObject(file);
  // verl chooses Transformer Engine's layers in code, whatever the config says.
  const args = new Args().with({ ...argsOf(config), transformer_impl: "transformer_engine" });
  return { args: withLeastDataParallelism(args), modelFiles };
}

/** `readFolders` reads one `torch_dist` folder, with the entries of others. */
export async function readVerlActor(
  actor: Place,
  listing: Listing,
  options: ReadOptions,
  readFolders: (folder: Place, listing: Listing, options: ReadOptions, others: Place[]) => Promise<Snapshot>,
): Promise<Snapshot> {
  const isSplit = !listing.has(VERL_FOLDER);
  const model = isSplit ? actor.child("model") : actor;
  const others = ["optimizer", "extra"].filter((name) => isSplit && listing.has(name));
  const [folder, published] = [model.child(VERL_FOLDER), model.child("huggingface")];
  const [stored, publishedFiles] = await Promise.all([folder, published].map((it) => it.listIfFolder()));
  const hasPublished = huggingFaceReader.recognizes(publishedFiles);
  if (stored.size === 0 && !hasPublished)
    throw new RestitchError("not-found", "it holds no weights", { file: model.path });

  const parts: Place[] = [];
  for (const part of others.map((name) => actor.child(name).child(VERL_FOLDER))) {
    // An export of the weights does not need the optimizer to be whole.
    if (!options.weightsOnly && (await part.stat())) parts.push(part);
  }
  const snapshot = stored.size > 0 ? await readFolders(folder, stored, options, parts) : undefined;
  if (snapshot && (options.raw || !hasPublished || snapshot.entries.some(isWeight))) {
    const isSkipped = options.weightsOnly && others.includes("optimizer");
    return isSkipped ? { ...snapshot, entries: [...snapshot.entries, UNREAD_OPTIMIZER] } : snapshot;
  }

  // Without `use_dist_checkpointing`, the weights are saved only as they are published.
  const weights = await huggingFaceReader.read(published, publishedFiles, options);
  if (!others.includes("optimizer") && !snapshot?.entries.some(({ role }) => role?.kind === "optimizer"))
    return weights;
  const reason = "the optimizer state cannot be read, because verl saved no weights under Megatron's names";
  const failure = (): RestitchError =>
    new RestitchError("unsupported", reason, { file: actor.path, hint: withoutOptimizer() });
  const checks = [...(weights.checks ?? []), { guards: [UNREAD_OPTIMIZER.name], failure }];
  return { ...weights, entries: [...weights.entries, UNREAD_OPTIMIZER], checks };
}
