// verl keeps an actor's `torch_dist` in `dist_ckpt/`, and since 0.9 one each in `model/`, `optimizer/` and `extra/`.
// Beside them are `transformer_config.json`, which gives the layout, and the model's config in `huggingface/`.
import { RestitchError } from "../../errors.ts";
import { isModelFile } from "../../models/model-files.ts";
import { entryAt } from "../../state/entry.ts";
import { isWeight } from "../../state/roles.ts";
import { openSideFiles } from "../../state/side-files.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { parseJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { huggingFaceReader } from "../huggingface/reader.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { Args } from "./args.ts";
import { VERL_CONFIG_FILE, VERL_FOLDER } from "./files.ts";
import { withoutOptimizer } from "./modules.ts";
import { argsOf, type TrainerContext, withLeastDataParallelism } from "./transformer-config.ts";

const listingOf = async (folder: Place): Promise<Listing> => ((await folder.stat()) ? folder.list() : new Map());

export async function readVerlContext(folder: Place): Promise<TrainerContext | undefined> {
  if (folder.name !== VERL_FOLDER) return undefined;
  const { parent } = folder;
  const file = (parent.name === "model" ? parent.parent : parent).child(VERL_CONFIG_FILE);
  const published = parent.child("huggingface");
  const modelFiles = await openSideFiles(published, await listingOf(published), isModelFile);
  if (!(await file.stat())) return { args: new Args(), modelFiles };
  const config = parseJsonObject(await file.readText(), file.path);
  // verl chooses Transformer Engine's layers in code, whatever the config says.
  const args = new Args().with({ ...argsOf(config), transformer_impl: "transformer_engine" });
  return { args: withLeastDataParallelism(args), modelFiles };
}

/** `readFolders` reads one `torch_dist` folder, with the entries of others. */
export async function readVerlActor(
  actor: Place,
  listing: Listing,
  options: ReadOptions,
  readFolders: (folder: Place, listing: Listing, options: ReadOptions, others: readonly Place[]) => Promise<Snapshot>,
): Promise<Snapshot> {
  const isSplit = !listing.has(VERL_FOLDER);
  const model = isSplit ? actor.child("model") : actor;
  const others = ["optimizer", "extra"].filter((name) => isSplit && listing.has(name));
  const [folder, published] = [model.child(VERL_FOLDER), model.child("huggingface")];
  const [stored, publishedFiles] = await Promise.all([folder, published].map(listingOf));
  const hasPublished = huggingFaceReader.recognizes(publishedFiles);
  if (stored.size === 0 && !hasPublished)
    throw new RestitchError("not-found", "it holds no weights", { file: model.path });

  const parts: Place[] = [];
  for (const part of others.map((name) => actor.child(name).child(VERL_FOLDER))) {
    // An export of the weights does not need the optimizer to be whole.
    if (!options.weightsOnly && (await part.stat())) parts.push(part);
  }
  const snapshot = stored.size > 0 ? await readFolders(folder, stored, options, parts) : undefined;
  const unread = entryAt(["optimizer"], "not read", { kind: "optimizer" });
  if (snapshot && (options.raw || !hasPublished || snapshot.entries.some(isWeight))) {
    const isSkipped = options.weightsOnly && others.includes("optimizer");
    return isSkipped ? { ...snapshot, entries: [...snapshot.entries, unread] } : snapshot;
  }

  // Without `use_dist_checkpointing`, the weights are saved only as they are published.
  const weights = await huggingFaceReader.read(published, publishedFiles, options);
  if (!others.includes("optimizer") && !snapshot?.entries.some(({ role }) => role?.kind === "optimizer"))
    return weights;
  const reason = "the optimizer state cannot be read, because verl saved no weights under Megatron's names";
  const failure = (): RestitchError =>
    new RestitchError("unsupported", reason, { file: actor.path, hint: withoutOptimizer() });
  return {
    ...weights,
    entries: [...weights.entries, unread],
    checks: [...(weights.checks ?? []), { guards: [unread.name], failure }],
  };
}
