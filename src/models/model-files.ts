// The files that make weights a model: its config, its tokenizer and any code of its own.

import type { Report } from "../state/report.ts";
import { openSideFiles } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { type JsonObject, parseJsonObject } from "../storage/json.ts";
import { locate } from "../storage/locate.ts";
import { readText } from "../storage/place.ts";
import type { ByteSource } from "../tensor/source.ts";

export const CONFIG_FILE = "config.json";

const TOKENIZER_FILE =
  /^(tokenizer.*\.(json|model.*)|(special_tokens_map|added_tokens|tekken|normalizer)\.json|vocab\.(json|txt)|merges\.txt|chat_template\.\w+|.*\.(model|tiktoken|spm))$/;
const CONFIG_FILES = /^(config|(generation|adapter|quantize|quantization|\w*processor)_config)\.json$/;
const MODEL_CODE = /^(modeling|configuration|tokenization|(image_|video_)?processing)_\w+\.py$/;

export type ModelFiles = ReadonlyMap<string, ByteSource>;

export function isTokenizerFile(name: string): boolean {
  return TOKENIZER_FILE.test(name);
}

export function isModelFile(name: string): boolean {
  return isTokenizerFile(name) || CONFIG_FILES.test(name) || MODEL_CODE.test(name);
}

/** The snapshot's side files, overlaid with the config at `configPath` and the model files beside it. */
export async function gatherModelFiles({ sideFiles }: Snapshot, configPath: string | undefined): Promise<ModelFiles> {
  if (configPath === undefined) return sideFiles;
  const place = await locate(configPath);
  const isFolder = (await place.stat())?.kind === "folder";
  const config = await (isFolder ? place.child(CONFIG_FILE) : place).open();
  const folder = isFolder ? place : place.parent;
  return new Map([
    ...sideFiles,
    ...(await openSideFiles(folder, await folder.list(), isModelFile)),
    [CONFIG_FILE, config],
  ]);
}

/** For outputs that hold a model and no training state. A licence and a model card stay with their model. */
export function keepModelFiles(files: ModelFiles, report: Report): ModelFiles {
  const kept = new Map(files);
  for (const name of files.keys()) {
    if (isModelFile(name) || /^(LICENSE|NOTICE|README)(\.\w+)?$/.test(name)) continue;
    report.omitFile(name, "not part of the model");
    kept.delete(name);
  }
  return kept;
}

export async function readConfig(files: ModelFiles): Promise<JsonObject | undefined> {
  const bytes = files.get(CONFIG_FILE);
  return bytes && parseJsonObject(await readText(bytes), bytes.name);
}

/** Sets the dtype in a config's text, if it has one. Parsing and printing it again would turn `10000.0` into an integer. */
export function withConfigDtype(text: string, dtype: string): string {
  return text.replace(/("(?:torch_)?dtype"\s*:\s*)"b?float(?:16|32|64)"/g, `$1"${dtype}"`);
}
