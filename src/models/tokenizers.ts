// Saving a tokenizer again rewrites its files: in a newer form, and with the padding and truncation last used.

import { createHash } from "node:crypto";
import { readAll } from "../storage/bytes.ts";
import { isJsonObject, type JsonObject, readJsonObject } from "../storage/json.ts";
import { readText } from "../storage/place.ts";
import { hasVocabulary, isTokenizerFile, type ModelFiles } from "./model-files.ts";

const SPECIAL_TOKENS = ["bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token"];

/** Whether the tokenizer among `other` has a token or a chat template that the one among `files` does not have. */
export async function addsToTokenizer(files: ModelFiles, other: ModelFiles): Promise<boolean> {
  if (![...other.keys()].some(isTokenizerFile)) return false;
  if (!hasVocabulary(files)) return true;
  // One at a time, since a parsed vocabulary is large.
  const [known, found] = [await traitsOf(files), await traitsOf(other)];
  // A tokenizer.json says all that the older files say.
  const isMoot = (trait: string): boolean => trait.startsWith("file ") && found.has("tokens");
  return [...found].some(([trait, value]) => !isMoot(trait) && known.get(trait) !== value);
}

/** What a tokenizer's files say of its tokens and templates, whichever file says it. */
async function traitsOf(files: ModelFiles): Promise<Map<string, unknown>> {
  const json = async (name: string): Promise<JsonObject> => {
    const bytes = files.get(name);
    return bytes ? readJsonObject(bytes) : {};
  };
  const traits = new Map<string, unknown>();
  const settings = {
    ...(await json("tokenizer_config.json")),
    ...(await json("special_tokens_map.json")),
    ...(await json("chat_template.json")),
  };
  const contentOf = (token: unknown): unknown => (isJsonObject(token) ? token.content : token);
  for (const key of SPECIAL_TOKENS) if (settings[key] != null) traits.set(key, contentOf(settings[key]));
  for (const [token, id] of Object.entries(await json("added_tokens.json"))) traits.set(`token ${id}`, token);
  for (const [id, token] of Object.entries(settings.added_tokens_decoder ?? {}))
    traits.set(`token ${id}`, contentOf(token));
  const { model, added_tokens: added } = await json("tokenizer.json");
  for (const token of Array.isArray(added) ? added.filter(isJsonObject) : [])
    traits.set(`token ${token.id}`, token.content);
  const file = files.get("tokenizer.json");
  const vocabulary = isJsonObject(model) && model.vocab ? JSON.stringify(model.vocab) : file && (await readText(file));
  if (vocabulary) traits.set("tokens", digest(vocabulary));

  const { chat_template: inline } = settings;
  if (typeof inline === "string") traits.set("template default", inline);
  for (const it of Array.isArray(inline) ? inline.filter(isJsonObject) : [])
    traits.set(`template ${it.name}`, it.template);
  for (const [name, bytes] of files) {
    const template = /([^/]+)\.jinja$/.exec(name)?.[1].replace(/^chat_template$/, "default");
    if (template && isTokenizerFile(name)) traits.set(`template ${template}`, await readText(bytes));
    else if (name !== "tokenizer.json" && hasVocabulary(new Map([[name, bytes]])))
      traits.set(`file ${name}`, digest(await readAll(bytes)));
  }
  return traits;
}

function digest(content: string | Uint8Array): string {
  return createHash("sha256").update(content).digest("hex");
}
