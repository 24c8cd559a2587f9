// Which importer takes a source: by the scheme of its URL, and by the model's family.

import { RestitchError } from "../../errors.ts";
import { locateSource } from "../../formats/locate-source.ts";
import { CONFIG_FILE } from "../../models/model-files.ts";
import { option } from "../../option-names.ts";
import { schemeOf } from "../../secrets.ts";
import { readJsonObject } from "../../storage/json.ts";
import { SCHEME_NAMES } from "../../storage/locate.ts";
import type { Place } from "../../storage/place.ts";
import type { ImportOptions } from "./options.ts";

/** How models of one origin are imported. */
export interface Importer {
  /** It takes sources that begin `scheme://`. A plain path has the scheme `file`. */
  readonly scheme: string;
  /** It takes only this family: the `model_type` in the source's config, or the `family` that the caller names. */
  readonly family?: string;
  /** What is imported when the source is the scheme alone. */
  readonly defaultSource?: string;
  /** The path or URL at which a source can be opened. By default, the source itself. */
  readonly resolve?: (source: string) => string | Promise<string>;
  /** Defaults for the import, such as `rules` or `afterImport`. */
  readonly options?: ImportOptions;
}

const DEFAULT_MODELS = {
  llama: "meta-llama/Llama-3.2-1B",
  mistral: "mistralai/Mistral-7B-v0.1",
  mixtral: "mistralai/Mixtral-8x7B-v0.1",
  qwen2: "Qwen/Qwen2.5-0.5B",
  qwen3: "Qwen/Qwen3-0.6B",
  qwen3_moe: "Qwen/Qwen3-30B-A3B",
  gpt2: "openai-community/gpt2",
};

/** The newest first. */
let importers: readonly Importer[] = [
  ...SCHEME_NAMES.map((scheme) => ({ scheme })),
  ...Object.entries(DEFAULT_MODELS).map(([family, name]) => ({ scheme: "hf", family, defaultSource: `hf://${name}` })),
];

/**
 * Adds an importer, ahead of any other for its scheme and family. The function that it returns removes it again.
 *
 * @example
 * ```ts
 * registerImporter({ scheme: "zoo", resolve: (source) => source.replace("zoo://", "s3://models/") });
 * ```
 */
export function registerImporter(importer: Importer): () => void {
  if (schemeOf(`${importer.scheme}://`) !== importer.scheme) {
    throw new RestitchError("invalid", `${JSON.stringify(importer.scheme)} is not a scheme`, {
      hint: 'Give a lower-case word such as "zoo", without "://"',
    });
  }
  const entry = { ...importer, resolve: importer.resolve?.bind(importer) };
  importers = [entry, ...importers];
  return () => {
    importers = importers.filter((other) => other !== entry);
  };
}

/** The importer for a source, and the place to which it leads. */
export async function chooseImporter(
  source: string,
  family: string | undefined,
): Promise<{ importer: Importer; place: Place }> {
  const isBare = importers.some(({ scheme }) => source === `${scheme}://` || (source === scheme && family));
  const scheme = isBare ? source.replace("://", "") : (schemeOf(source) ?? "file");
  const candidates = importers.filter((importer) => importer.scheme === scheme);
  const ofFamily = (name: unknown): Importer | undefined => candidates.find((importer) => importer.family === name);
  const follow = async ({ resolve }: Importer, from: string): Promise<Place> =>
    locateSource((await resolve?.(from)) ?? from);

  const isKnown = family === undefined || importers.some((importer) => importer.family === family);
  const first = isKnown ? (ofFamily(family) ?? ofFamily(undefined)) : undefined;
  if (!first) throw noImporter(scheme, family, candidates);
  const named = isBare ? first.defaultSource : source;
  if (named === undefined) {
    const families = candidates.flatMap((importer) => (importer.defaultSource && importer.family) || []);
    throw new RestitchError("invalid", `${scheme}:// alone names no model`, {
      hint: `Add its name${families.length > 0 ? `, or pass ${option("family")} with one of ${families.join(", ")}` : ""}`,
    });
  }
  const place = await follow(first, named);
  const specific = family === undefined && candidates.length > 1 ? ofFamily(await modelTypeAt(place)) : undefined;
  if (!specific || specific === first) return { importer: first, place };
  return { importer: specific, place: specific.resolve ? await follow(specific, named) : place };
}

async function modelTypeAt(place: Place): Promise<unknown> {
  const config = place.child(CONFIG_FILE);
  if ((await config.stat())?.kind !== "file") return undefined;
  return (await readJsonObject(config)).model_type;
}

function noImporter(scheme: string, family: string | undefined, candidates: readonly Importer[]): RestitchError {
  const listed = (names: string[]): string => [...new Set(names)].join(", ");
  const families = listed(candidates.flatMap((importer) => importer.family ?? []));
  const schemes = `Use a path, or one of ${listed(importers.map((importer) => `${importer.scheme}://`))}`;
  const hint =
    candidates.length === 0 ? schemes : families ? `Its families are ${families}` : `Leave out ${option("family")}`;
  return new RestitchError("unsupported", `no importer takes ${family ?? "any model"} from ${scheme}://`, { hint });
}
