// The files that make weights a model: its config, its tokenizer and any code of its own.

import type { Report } from "../state/report.ts";
import { isModelSubfolder } from "../state/side-files.ts";
import { isJsonObject, type JsonObject, readJsonObject } from "../storage/json.ts";
import { readText } from "../storage/place.ts";
import type { ByteSource } from "../tensor/source.ts";
import { findModelCode } from "./model-code.ts";

export const CONFIG_FILE = "config.json";
export const ADAPTER_CONFIG_FILE = "adapter_config.json";

const TOKENIZER_FILE =
  /^(tokenizer[^/]*\.(json|model[^/]*)|(special_tokens_map|added_tokens|tekken|normalizer|emoji|(entity|target)_vocab|vocab-(src|tgt))\.json|vocab\.(json|txt)|merges\.txt|bpe\.codes|chat_template\.\w+|additional_chat_templates\/[^/]+\.jinja|[^/]*\.(model|tiktoken|spm))$/;
const TOKENIZER_SETTINGS = /^(tokenizer_config|special_tokens_map|added_tokens|normalizer|chat_template)\.|\.jinja$/;
const CHAT_TEMPLATE = /^chat_template\./;
const CONFIG_FILES = /^(config|(generation|adapter|quantize|quantization|audio_tokenizer|\w*processor)_config)\.json$/;
const SENTENCE_TRANSFORMERS_FILE = /^(modules|config_sentence_transformers|(sentence_[\w-]+|router)_config)\.json$/;
const MODULE_WEIGHTS = /^\d+_\w+\/(.+\/)?(model\.safetensors|pytorch_model\.bin)$/;
const MODEL_CODE = /^(modeling|configuration|tokenization|(image_|video_)?processing)_\w+\.py$/;

export type ModelFiles = ReadonlyMap<string, ByteSource>;

export function isTokenizerFile(name: string): boolean {
  return TOKENIZER_FILE.test(name);
}

/** By a file's path. It does not judge the subfolder: see `isModelFileAmong`. */
export function isModelFile(path: string): boolean {
  const name = path.slice(path.lastIndexOf("/") + 1);
  const isNamedSo = [TOKENIZER_FILE, CONFIG_FILES, SENTENCE_TRANSFORMERS_FILE, MODEL_CODE].some((it) => it.test(name));
  return isNamedSo || isTokenizerFile(path) || isModuleWeights(path);
}

/** For any file under a folder, of whose files `paths` holds all. */
export function isModelFileAmong(path: string, paths: { has(path: string): boolean }): boolean {
  return isModelFile(path) && (!path.includes("/") || isModelSubfolder(path.split("/")[0], paths));
}

/** The weights of a sentence-transformers module after the first, such as a projection. */
export function isModuleWeights(path: string): boolean {
  return MODULE_WEIGHTS.test(path);
}

/** `files`, with the tokenizer among `other` in place of their own, if there is one. */
export async function withTokenizerOf(files: ModelFiles, other: ModelFiles): Promise<ModelFiles> {
  const given = new Map([...other].filter(([name]) => isTokenizerFile(name)));
  const settings = given.get("tokenizer_config.json");
  const hasTemplate =
    [...given.keys()].some((name) => CHAT_TEMPLATE.test(name)) ||
    (settings !== undefined && /"chat_template"\s*:\s*["[]/.test(await readText(settings)));
  // Files of two tokenizers must not mix: one's tokenizer.json would hide the other's tokenizer.model. Settings that
  // come without a vocabulary are laid over the one that is there.
  const isReplaced = hasVocabulary(given)
    ? isTokenizerFile
    : (name: string): boolean => hasTemplate && (CHAT_TEMPLATE.test(name) || name.endsWith(".jinja"));
  return new Map([...[...files].filter(([name]) => !isReplaced(name)), ...given]);
}

export function hasVocabulary(files: ModelFiles): boolean {
  return [...files.keys()].some((name) => isTokenizerFile(name) && !TOKENIZER_SETTINGS.test(name));
}

/** For outputs that hold every side file. */
export async function withModelCode(files: ModelFiles, report: Report): Promise<ModelFiles> {
  return new Map([...files, ...(await findModelCode(files, report))]);
}

/** For outputs that hold a model and no training state. A licence and a model card stay with their model. */
export async function keepModelFiles(files: ModelFiles, report: Report): Promise<ModelFiles> {
  const code = await findModelCode(files, report);
  const kept = new Map([...files, ...code]);
  for (const name of files.keys()) {
    if (isModelFile(name) || code.has(name) || /^(LICENSE|NOTICE|README)(\.\w+)?$/.test(name)) continue;
    report.omitFile(name, "not part of the model");
    kept.delete(name);
  }
  return kept;
}

export async function readConfig(files: ModelFiles): Promise<JsonObject | undefined> {
  const bytes = files.get(CONFIG_FILE);
  return bytes && readJsonObject(bytes);
}

/** The language model's settings, which a multimodal model's config nests. */
export function textConfigOf(config: JsonObject = {}): JsonObject {
  return isJsonObject(config.text_config) ? config.text_config : config;
}

/** What a config says of tying the head to the embedding, if anything. */
export function statedTie(config: JsonObject = {}): unknown {
  return config.tie_word_embeddings ?? textConfigOf(config).tie_word_embeddings;
}

/** What transformers' configs call a classifier's labels by default. */
export function numberedLabels(count: number): JsonObject {
  const labels = Array.from({ length: count }, (_, id) => `LABEL_${id}`);
  return { id2label: { ...labels }, label2id: Object.fromEntries(labels.map((label, id) => [label, id])) };
}

/** Sets the dtype in a config's text, if it has one. Parsing and printing it again would turn `10000.0` into an integer. */
export function withConfigDtype(text: string, dtype: string): string {
  return text.replace(/("(?:torch_)?dtype"\s*:\s*)"b?float(?:16|32|64)"/g, `$1"${dtype}"`);
}
