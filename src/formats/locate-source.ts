import { RestitchError } from "../errors.ts";
import { locate } from "../storage/locate.ts";
import { overlay } from "../storage/overlay.ts";
import type { Place } from "../storage/place.ts";
import type { UsualNames } from "../storage/read-only.ts";
import type { Storage } from "../storage/storage.ts";
import { COMMON_FILE } from "./megatron/files.ts";
import { FORMATS, INDEX_FILES } from "./registry.ts";
import { stepFolderName, TRACKER_FILE } from "./run-folder.ts";

const JSON_FILES = ["generation_config", "adapter_config", "tokenizer", "tokenizer_config"];

const USUAL_NAMES: UsualNames = {
  marks: [...INDEX_FILES, TRACKER_FILE, "config.json"],
  others: [
    ...[...JSON_FILES, "special_tokens_map", "added_tokens", "vocab", "preprocessor_config"].map(
      (stem) => `${stem}.json`,
    ),
    ...["vocab.txt", "merges.txt", "tokenizer.model", "chat_template.jinja", COMMON_FILE],
  ],
  async folderNamedBy(file) {
    if (file.name !== TRACKER_FILE) return undefined;
    const text = (await file.readText()).trim();
    return stepFolderName(/^\d+$/.test(text) ? Number(text) : "release");
  },
};

/**
 * Like `locate`, for a checkpoint to read. On a web server its files are looked for by their usual names. Several
 * folders, each with some of one checkpoint's files, become one place.
 */
export async function locateSource(paths: string | readonly string[], storage?: Storage): Promise<Place> {
  const places = await Promise.all([paths].flat().map((path) => locate(path, storage, USUAL_NAMES)));
  if (places.length === 0) throw new RestitchError("invalid", "the list of sources is empty");
  const perNode = FORMATS.flatMap((format) => format.perNode ?? []);
  return places.length === 1 ? places[0] : overlay(places, perNode);
}
