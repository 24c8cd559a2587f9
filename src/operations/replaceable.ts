// Whether a folder is one checkpoint and nothing else, so that `overwrite` gives up no more than the user means to.
import { RestitchError } from "../errors.ts";
import { CHECKPOINT_FILES, FORMATS } from "../formats/registry.ts";
import { isModelFileAmong } from "../models/model-files.ts";
import type { Place } from "../storage/place.ts";
import { isStagingName } from "../storage/staging/files.ts";
import { filesUnder } from "../storage/walk.ts";

/** The weights that transformers, diffusers and peft look for. Any other safetensors file is an export of its own. */
const WEIGHTS =
  /^(adapter_|pytorch_|diffusion_pytorch_|shard-\d+-)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?$/;
const LIKE_WEIGHTS = /\.(safetensors|bin|index\.json)$/;
/** A conversion copies these from its source, and a user may write them as well. */
const DOCUMENT = /^(LICENSE|NOTICE|README)(\.\w+)?$/;

type Content = "a model" | "an adapter" | "training state";

/** What a file is the data of, by its path in the folder. */
function contentOf(name: string, names: ReadonlySet<string>): Content | undefined {
  if (FORMATS.some(({ owns }) => owns?.(name, names))) return "training state";
  if (WEIGHTS.test(name)) return name.startsWith("adapter_") ? "an adapter" : "a model";
  const [top] = name.split("/");
  if (name.startsWith(".import") || LIKE_WEIGHTS.test(name) || (top !== name && !name.endsWith(".pt")))
    return undefined;
  return CHECKPOINT_FILES.some((pattern) => pattern.test(top)) ? "training state" : undefined;
}

function contentsOf(names: readonly string[]): Content[] {
  const all = new Set(names);
  return [...new Set(names.flatMap((name) => contentOf(name, all) ?? []))];
}

function refusal({ path }: Place, holds: string): RestitchError {
  const hint = "Write somewhere else, or remove the folder yourself";
  return new RestitchError("exists", `it holds ${holds}, so it will not be replaced`, { file: path, hint });
}

export function notReplaced(folder: Place, stranger: string): RestitchError {
  return refusal(folder, `${JSON.stringify(stranger)}, which is no part of a checkpoint`);
}

/**
 * Throws unless the files `written` may take the place of all in `folder`. `recorded` are those that an import lists as
 * its own. What is `kept` may be the user's, and goes into the new folder.
 */
export async function examineReplaced(
  folder: Place,
  written: readonly string[],
  recorded: readonly string[],
): Promise<{ kept: string[]; losesTrainingState: boolean }> {
  const found = (await folder.stat()) ? [...(await filesUnder(folder)).keys()] : [];
  const names = found.filter((name) => !isStagingName(name.split("/")[0]));
  const [old, fresh] = [contentsOf(names), contentsOf(written)];
  const known = new Set([...written, ...recorded, ".import.json"]);
  const present = new Set(names);
  const unknown = names.filter((name) => !known.has(name) && !contentOf(name, present));
  // Without weights, a config or a tokenizer is not the rest of an old output.
  const stranger = unknown.find((name) => !DOCUMENT.test(name) && !(old.length > 0 && isModelFileAmong(name, present)));
  if (stranger !== undefined) throw notReplaced(folder, stranger);

  const lost = old.filter((content) => !fresh.includes(content));
  if (lost.length > 0 && old.length > 1) throw refusal(folder, `both ${old.join(" and ")}`);
  if (lost.length > 0 && [...old, ...fresh].includes("an adapter"))
    throw refusal(folder, `${old[0]}, of which ${fresh[0] ?? "this output"} is no new version`);
  return { kept: unknown.filter((name) => DOCUMENT.test(name)), losesTrainingState: lost.includes("training state") };
}
