import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { CONFIG_FILE } from "../../models/model-files.ts";
import { type Entry, entryAt, isTensorEntry } from "../../state/entry.ts";
import { openSideFiles } from "../../state/side-files.ts";
import { flatten } from "../../state/tree.ts";
import { isJsonObject, readJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import type { FolderReader, ListedFolder, Listing } from "../reader.ts";
import { readSafetensors } from "../safetensors/read.ts";
import { readTorchFile } from "../torch/read.ts";

/** In the order in which transformers looks for them. */
export const ENTRY_POINTS = ["model", "adapter_model", "diffusion_pytorch_model"]
  .map((stem) => `${stem}.safetensors`)
  .concat("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin")
  .flatMap((name) => [name, `${name}.index.json`]);
const SHARD = /^(?:model|(?:diffusion_)?pytorch_model)-\d+-of-\d+\.(?:safetensors|bin)$/;

/** A config can name the file that transformers loads, whatever else is there. */
export const NAMED_WEIGHTS = /(?<="transformers_weights"\s{0,9}:\s{0,9}")[^"]+/;
const weightsNamedIn = (config: string): string | undefined => NAMED_WEIGHTS.exec(config)?.[0];

/** Whether the config names one of the folder's files as the weights, which then need no usual name. */
export async function holdsNamedWeights(folder: Place, listing: Listing): Promise<boolean> {
  if (!listing.has(CONFIG_FILE) || ![...listing.keys()].some((name) => name.includes(".safetensors"))) return false;
  return listing.has(weightsNamedIn(await folder.child(CONFIG_FILE).readText()) ?? "");
}

export const huggingFaceReader: FolderReader = {
  recognizes: (listing) =>
    ENTRY_POINTS.some((name) => listing.has(name)) || [...listing.keys()].some((name) => SHARD.test(name)),

  async read(folder, listing, options) {
    const named = listing.has(CONFIG_FILE) ? weightsNamedIn(await folder.child(CONFIG_FILE).readText()) : undefined;
    const entryPoint = named ?? ENTRY_POINTS.find((name) => listing.has(name));
    if (named !== undefined && !(await folder.child(named).stat())) {
      const reason = `${CONFIG_FILE} names this file in transformers_weights, and it is missing`;
      throw new RestitchError("damaged", reason, { file: folder.child(named).path });
    }
    if (!entryPoint) {
      const hint = "The index is written last, so the save or the download did not finish";
      throw new RestitchError("damaged", "it has shards of a model, and no index of them", { file: folder.path, hint });
    }
    const { files, entries } = await readWeights({ folder, listing, options }, entryPoint);
    const others = ENTRY_POINTS.filter((name) => !named && name !== entryPoint && listing.has(name));
    const otherCopies = others.map((name) => ({
      file: folder.child(name).path,
      read: async () => (await readWeights({ folder, listing, options }, name)).entries,
    }));
    const isSideFile = (name: string): boolean => ![entryPoint, ...files].includes(name) && !isOtherWeights(name);
    const shadowed = `${entryPoint}.index.json`;
    return {
      format: "hf",
      naming: "hf",
      origin: folder.path,
      entries,
      evidence: { otherCopies },
      sideFiles: await openSideFiles(folder, listing, isSideFile),
      warnings: listing.has(shadowed)
        ? [`${entryPoint} was read and ${shadowed} ignored, as transformers does; one may be stale`]
        : [],
    };
  },
};

async function readWeights(source: ListedFolder, entryPoint: string): Promise<{ files: string[]; entries: Entry[] }> {
  const { folder } = source;
  const weightMap = entryPoint.endsWith(".json")
    ? await readWeightMap(folder.child(entryPoint))
    : new Map<string, string>();
  const files = weightMap.size > 0 ? [...new Set(weightMap.values())].sort() : [entryPoint];
  const contents = await mapConcurrently(files, (name) => readWeightFile(source, name));

  const entries = new Map<string, Entry>();
  for (const [index, file] of files.entries()) {
    for (const entry of contents[index])
      if ((weightMap.get(entry.name) ?? file) === file) entries.set(entry.name, entry);
  }
  for (const [tensor, file] of weightMap) {
    if (entries.has(tensor)) continue;
    const reason = `${entryPoint} lists it, and the file does not hold it`;
    throw new RestitchError("damaged", reason, { file: folder.child(file).path, tensor });
  }
  return { files, entries: [...entries.values()] };
}

/** Repositories often hold the same weights in several formats. */
function isOtherWeights(name: string): boolean {
  return ENTRY_POINTS.includes(name) || SHARD.test(name) || /^\.|\.(h5|msgpack|ot|onnx|tflite|gguf)$/.test(name);
}

async function readWeightMap(index: Place): Promise<Map<string, string>> {
  const { weight_map: weightMap } = await readJsonObject(index);
  const pairs = isJsonObject(weightMap) ? Object.entries(weightMap) : [];
  if (pairs.length === 0 || pairs.some(([, file]) => typeof file !== "string")) {
    throw new RestitchError("damaged", "it has no weight_map from names to files", { file: index.path });
  }
  return new Map(pairs as [string, string][]);
}

async function readWeightFile({ folder, listing, options: { check } }: ListedFolder, name: string): Promise<Entry[]> {
  const file = folder.child(name);
  const info = listing.get(name) ?? (await file.stat());
  if (!info) throw new RestitchError("damaged", "the index names this file, and it is missing", { file: file.path });
  const bytes = await file.open(info);
  const entries = name.endsWith(".safetensors")
    ? Array.from((await readSafetensors(bytes, 0, { check })).tensors, ([key, tensor]) => entryAt([key], tensor))
    : flatten(await readTorchFile(bytes, { check }));
  return entries.map((entry) =>
    isTensorEntry(entry) && entry.path.length === 1
      ? { ...entry, role: { kind: "weight", parameter: entry.name } }
      : entry,
  );
}
