// The config and the tokenizer that the user gives, for a checkpoint that has none or the wrong ones.

import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { hubHint } from "../formats/open.ts";
import {
  ADAPTER_CONFIG_FILE,
  CONFIG_FILE,
  hasVocabulary,
  isModelFile,
  isModuleWeights,
  isTokenizerFile,
  withTokenizerOf,
} from "../models/model-files.ts";
import { option } from "../option-names.ts";
import type { Report } from "../state/report.ts";
import { openSideFiles, sideFileFolders, sideFilesIn } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";

/**
 * `path` is a model's config, an adapter's, or a folder with either. The other model files there only supply what the
 * snapshot lacks, since a fine-tune often has its own chat template and end token.
 */
export async function withGivenConfig(
  snapshot: Snapshot,
  path: string,
  tokenizer: string | boolean | undefined,
  report: Report,
): Promise<Snapshot> {
  const place = await locateSource(path);
  const info = await place.stat();
  if (!info)
    throw new RestitchError("not-found", "no such file or folder", { file: place.path, hint: await hubHint(place) });
  const isFolder = info.kind === "folder";
  const folder = isFolder ? place : place.parent;
  const file = isFolder ? undefined : await place.open();
  const beside = await openSideFiles(folder, await folder.list(), isModelFile);
  if (file) {
    sideFileFolders.set(file, folder);
    beside.set(/"(lora_alpha|peft_type)"\s*:/.test(await place.readText()) ? ADAPTER_CONFIG_FILE : CONFIG_FILE, file);
  }
  const configs = [...beside].filter(([name]) => name === CONFIG_FILE || name === ADAPTER_CONFIG_FILE);
  if (configs.length === 0)
    throw new RestitchError("not-found", "no such file", { file: folder.child(CONFIG_FILE).path });
  const own = snapshot.sideFiles;
  for (const name of [...beside.keys()].filter((it) => isModuleWeights(it) && !own.has(it)))
    report.warn(`${name} was taken from beside the config, and holds none of this checkpoint's training`);
  if ((tokenizer ?? true) === true && hasVocabulary(own) && hasVocabulary(beside))
    report.warn(`the source's own tokenizer was kept: ${option("tokenizer")} takes the one beside the config`);
  return { ...snapshot, sideFiles: new Map([...(await withTokenizerOf(beside, own)), ...own, ...configs]) };
}

export async function withGivenTokenizer(snapshot: Snapshot, path: string): Promise<Snapshot> {
  const folder = await locateSource(path);
  const files = await sideFilesIn(folder, isTokenizerFile);
  if (files.size === 0) {
    const hint = (await hubHint(folder)) ?? "Give the folder that the tokenizer's save_pretrained wrote";
    throw new RestitchError("not-found", "it is no folder with a tokenizer", { file: folder.path, hint });
  }
  return { ...snapshot, sideFiles: await withTokenizerOf(snapshot.sideFiles, files) };
}

export function withoutTokenizer(snapshot: Snapshot, report: Report): Snapshot {
  return withoutFiles(snapshot, isTokenizerFile, "the tokenizer was turned off", report);
}

/** A model card gives a model's name, training and scores, none of which hold for a model that is made from it. */
export function withoutModelCard(snapshot: Snapshot, report: Report): Snapshot {
  return withoutFiles(snapshot, (name) => /^README(\.\w+)?$/.test(name), "it describes another model", report);
}

function withoutFiles(snapshot: Snapshot, drops: (name: string) => boolean, reason: string, report: Report): Snapshot {
  const sideFiles = new Map(snapshot.sideFiles);
  for (const name of [...sideFiles.keys()].filter(drops)) {
    report.omitFile(name, reason);
    sideFiles.delete(name);
  }
  return { ...snapshot, sideFiles };
}
