// A conversion that is done once: its result is found again by whoever asks for the same.

import { createHash } from "node:crypto";
import { resolve } from "node:path";
import { fingerprint } from "../engine/fingerprint.ts";
import { type OutputFile, planFiles } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { FORMATS } from "../formats/registry.ts";
import { isTokenizerFile } from "../models/model-files.ts";
import { openCheckpoint } from "../runs/choose-step.ts";
import { schemeOf } from "../secrets.ts";
import { localStorage } from "../storage/local.ts";
import { locate } from "../storage/locate.ts";
import { withLock } from "../storage/lock.ts";
import { Place } from "../storage/place.ts";
import { clear, isResumable, stagingFoldersAround } from "../storage/staging/leftovers.ts";
import { type Conversion, carryOut, impliedFormat, planConversion, resultOf } from "./convert.ts";
import { canonical } from "./destination.ts";
import { cacheEntry, hasRemains, isComplete, isOutdated, lockFor, readRecord, recordFile } from "./import/cache.ts";
import { runHooks, tokenizerHook } from "./import/hooks.ts";
import { chooseImporter } from "./import/importers.ts";
import type { ImportOptions, ImportResult } from "./import/options.ts";

/** What a format that is one file is called in the cache. */
const FILE_NAMES: Record<string, string> = { safetensors: "model.safetensors", torch: "model.pt" };
const NOTHING_COMMITTED = { resumedFiles: 0, pendingRanks: [] };

/**
 * Converts a published model, by default to Megatron's format and into a cache. If the same import is already complete
 * there, or another process is making it, that result is used.
 *
 * @example
 * ```ts
 * const { path } = await importCheckpoint("hf://Qwen/Qwen3-0.6B", { tp: 2 });
 * ```
 */
export async function importCheckpoint(source: string, given: ImportOptions = {}): Promise<ImportResult> {
  given.signal?.throwIfAborted();
  const { importer, place: found } = await chooseImporter(source, given.family);
  // The key holds the names of the files read, which must not depend on the working folder.
  const isLocal = found.storage === localStorage && (await found.stat());
  const place = isLocal ? new Place(localStorage, resolve(found.path)) : found;
  const stated = Object.entries(given).filter(([, value]) => value !== undefined);
  const options: ImportOptions = { ...importer.options, ...Object.fromEntries(stated) };
  const output = options.output === undefined ? undefined : await locate(options.output);
  const to = options.to ?? (output && impliedFormat(output.name)) ?? "megatron";
  const named = output ?? new Place(localStorage, FILE_NAMES[to] ?? "model");
  const conversion = await planConversion(place, named, { ...options, to });
  checkSideFiles(conversion, options);

  const origin = (await canonical(place)).path;
  const key = keyOf(origin, conversion, options);
  const entry = cacheEntry(origin, key);
  const destination = output ?? (conversion.output.kind === "file" ? entry.child(named.name) : entry);
  const job: Job = { conversion, origin, key, destination, options };

  const reuse = async (): Promise<ImportResult | undefined> => (options.overwrite ? undefined : existing(job));
  // The ranks of a distributed import must not wait for each other.
  if (options.dryRun || options.distributed) return (await reuse()) ?? make(job);

  const real = await canonical(destination);
  const obtain = async (): Promise<ImportResult> => {
    const result = await reuse();
    if (!result) return make(job);
    // An import that was killed just after its commit has left the copy that it replaced.
    await clear(await stagingFoldersAround(real), { keep: isResumable });
    return result;
  };
  // A hit writes nothing, so a cache can be shared read-only.
  return ((await hasRemains(real)) ? undefined : await reuse()) ?? withLock(lockFor(real), obtain, options.signal);
}

/**
 * The path of a distributed checkpoint with a pretrained model's weights. That is `source` itself if it is one already,
 * Megatron's or PyTorch's; with `to`, only if it has that format. Anything else is imported, and an `org/name` that is
 * not a path here is taken from the Hub.
 *
 * @example
 * ```ts
 * const pretrained = await prepareCheckpoint("Qwen/Qwen3-0.6B");
 * ```
 */
export async function prepareCheckpoint(source: string, options: ImportOptions = {}): Promise<string> {
  const scheme = schemeOf(source);
  if (scheme === undefined || scheme === "file" || scheme === "s3") {
    const place = await locateSource(source);
    if (scheme === undefined && /^\w[\w.-]*\/\w[\w.-]*(@.+)?$/.test(source) && !(await place.parent.stat()))
      return prepareCheckpoint(`hf://${source}`, options);
    const { format } = await openCheckpoint(place, { iteration: options.iteration, weightsOnly: true });
    if (
      FORMATS.some(({ name, loadsAtAnyLayout }) => loadsAtAnyLayout && name === format) &&
      format === (options.to ?? format)
    )
      return source;
  }
  return (await importCheckpoint(source, options)).path;
}

interface Job {
  readonly conversion: Conversion;
  /** The source's absolute path, or its URL with the commit. */
  readonly origin: string;
  readonly key: string;
  readonly destination: Place;
  readonly options: ImportOptions;
}

function checkSideFiles({ plan, report, output, to }: Conversion, options: ImportOptions): void {
  if (output.kind === "file" && options.afterImport)
    throw new RestitchError("invalid", `afterImport needs a folder, and ${to} is one file`);
  if (output.kind !== "file" && (options.tokenizer ?? true) && !plan.some(({ name }) => isTokenizerFile(name)))
    report.warn("no tokenizer was found to bring along");
}

/** A plan names the revision of every file that it reads, and shows the effect of every option that has one. */
function keyOf(origin: string, { plan, to }: Conversion, { check = true, afterImport }: ImportOptions): string {
  const parts = [origin, to, fingerprint(plan), check, afterImport?.toString()];
  return createHash("sha256").update(JSON.stringify(parts)).digest("hex").slice(0, 16);
}

async function existing({ conversion, key, destination, options }: Job): Promise<ImportResult | undefined> {
  const { output, plan } = conversion;
  // A single file has no room for a record, but in the cache its folder's name holds the key.
  const known = output.kind === "file" ? { key, files: plan } : await readRecord(destination, output);
  if (known?.key !== key || (output.kind === "file" && options.output !== undefined)) return undefined;
  if (!(await isComplete(destination, output, known.files)) || (await isOutdated(destination, output, plan)))
    return undefined;
  return { path: destination.path, cached: true, ...resultOf(conversion, NOTHING_COMMITTED, known.files) };
}

async function make({ conversion, origin, key, destination, options }: Job): Promise<ImportResult> {
  const { output } = conversion;
  const { path } = destination;
  const isFolder = output.kind !== "file";
  const tokenizer = conversion.plan.filter(({ name }) => isFolder && isTokenizerFile(name));
  const plan = conversion.plan.filter((file) => !tokenizer.includes(file));
  const hooks = [tokenizerHook(tokenizer, options), options.afterImport ?? []].flat();

  let files = conversion.plan;
  const addFiles = async (): Promise<OutputFile[]> => {
    const added = await runHooks(hooks, { source: origin, path }, plan);
    files = [...planFiles(added), ...plan];
    return [...added, recordFile(key, origin, files)];
  };
  const replaces = async (): Promise<string[]> =>
    (await readRecord(destination, output))?.files.map(({ name }) => name) ?? [];
  const committed = await carryOut({ ...conversion, plan }, destination, {
    ...options,
    // An incomplete import in the cache is always replaced.
    overwrite: options.overwrite || options.output === undefined,
    addition: isFolder ? { files: addFiles, replaces } : undefined,
  });
  return { path, cached: false, ...resultOf(conversion, committed, files) };
}
