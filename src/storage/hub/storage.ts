// A model on the Hugging Face Hub, at one commit, as a storage that is only read.

import { RestitchError } from "../../errors.ts";
import type { ByteSource, FileAddress } from "../../tensor/source.ts";
import { remoteBytes } from "../http/ranges.ts";
import { HttpError, NetworkError } from "../http/request.ts";
import { readFileAt } from "../open-file.ts";
import { Place } from "../place.ts";
import { listedFiles, READ_ONLY, type ReadOnlyStorage } from "../read-only.ts";
import {
  COMMIT,
  fetchRevision,
  fileResource,
  type HubFile,
  isPlainPath,
  pathOf,
  type Repository,
  type Revision,
} from "./api.ts";
import { hasherFor, ModelCache, wrongHash } from "./cache.ts";
import { type HubSettings, hubSettings } from "./settings.ts";

const ADDRESS =
  /^hf:\/\/(?:(models|datasets|spaces|kernels|buckets)\/)?(\w[\w.-]*(?:\/\w[\w.-]*)?)(?:@(refs\/(?:pr|convert)\/[^/]+|[^/]+))?(\/.*)?$/i;
const WEIGHTS = /\.(safetensors|bin|pt|pth|ckpt|distcp|pdparams)$/;
/** Files that a conversion leaves on the Hub, and without which a cached commit still counts as complete. */
const NEVER_READ = /(^|\/)\.git|\.(md|png|jpe?g|gif|svg|pdf)$/i;

interface Model extends Revision {
  readonly settings: HubSettings;
  readonly cache: ModelCache;
  readonly repository: Repository;
  /** As the user gave it. */
  readonly revision: string;
}

/** The place at `hf://[type/]org/name[@revision][/path]`. The revision is settled now, so a push cannot mix two commits. */
export async function locateOnHub(address: string): Promise<Place> {
  const [, prefix = "models", id, given, inner = ""] = ADDRESS.exec(address) ?? [];
  const [type, revision] = [prefix.toLowerCase(), given?.replace(/%2f/gi, "/") ?? "main"];
  const details = { file: address, hint: "Write hf://[models/|datasets/|spaces/]org/name[@revision][/path]" };
  if (!id || !isPlainPath(revision)) throw new RestitchError("invalid", "it does not name a model", details);
  if (type !== "models" && type !== "datasets" && type !== "spaces")
    throw new RestitchError("unsupported", `the Hub's ${type} cannot be read`, details);
  const root = address.slice(0, address.length - inner.length);
  const [settings, repository] = [hubSettings(), { type, id }] as const;
  const wanted = { settings, repository, revision, cache: new ModelCache(settings.cache, repository) };
  const warnings: string[] = [];
  const found = await findRevision(wanted, root, warnings);
  return new Place(hubStorage(root, { ...wanted, ...found }, warnings), address);
}

/** As in Python, a commit that is cached needs no request, and the cache stands in for a Hub that fails or refuses. */
async function findRevision(
  { settings, cache, repository, revision }: Omit<Model, keyof Revision>,
  name: string,
  warnings: string[],
): Promise<Revision> {
  const cached = cache.revision(revision);
  const hasWeights = [...(cached?.files.keys() ?? [])].some((file) => WEIGHTS.test(file));
  if (settings.offline) {
    if (!hasWeights) warnings.push("HF_HUB_OFFLINE is set, and the model's weights are not in the cache");
    if (cached) return cached;
    const hint = `Unset HF_HUB_OFFLINE, or download it to ${settings.cache} first`;
    throw new RestitchError("not-found", "it is not in the cache, and the Hub is turned off", { file: name, hint });
  }
  const listed = COMMIT.test(revision) ? cache.listing(revision) : undefined;
  if (listed && [...listed.files.keys()].every((file) => cached?.files.has(file) || NEVER_READ.test(file)))
    return listed;
  try {
    const found = await fetchRevision(settings, repository, revision, { name, optional: hasWeights });
    const lacking = [...found.files].find(([file, { absence }]) => absence && cached?.files.has(file));
    if (lacking) throw lacking[1].absence;
    return found;
  } catch (error) {
    const isOutage =
      error instanceof NetworkError || (error instanceof HttpError && error.hubCode !== "RevisionNotFound");
    if (!cached || !isOutage) throw error;
    const lacking = hasWeights ? "" : ", which include no weights,";
    warnings.push(
      `the Hub could not be reached, so the cached files of commit ${cached.commit}${lacking} were used: ${error.reason}`,
    );
    return cached;
  }
}

function hubStorage(root: string, model: Model, warnings: readonly string[]): ReadOnlyStorage {
  const { repository, commit, files } = model;

  return {
    ...READ_ONLY,
    warnings,
    ...listedFiles(root, files, commit),
    open: (path) => hubBytes(model, path.slice(root.length + 1)),
    canonical: async (path) => `hf://${pathOf(repository)}@${commit}${path.slice(root.length)}`,
  };
}

/** A cache that cannot be written, such as one shared read-only, is still good for what it holds. */
function ifWritable(change: () => void): void {
  try {
    change();
  } catch (error) {
    if (!(error instanceof RestitchError)) throw error;
  }
}

/** Reads from the cache if the file is there, and else by range. */
function hubBytes({ settings, cache, repository, revision, commit, files }: Model, name: string): ByteSource {
  const file = files.get(name) as HubFile;
  const { size, hash, absence } = file;
  if (absence) throw absence;
  const remote = { ...fileResource(settings, repository, commit, name), size };
  const ranges = remoteBytes(remote);
  // No time is noted, since another process may put the same content in its place at any moment.
  const find = (): FileAddress | undefined => {
    const path = cache.find(commit, name, file);
    return path === undefined ? undefined : { path };
  };
  let address = find();
  return {
    ...ranges,
    version: commit,
    get address() {
      return address;
    },

    async read(into, position) {
      if (address) await readFileAt(address, into, position);
      else await ranges.read(into, position);
      if (into.length < size || !hash) return;
      // A file that is read whole, such as a config, can be checked, and is wanted again when there is no network.
      if (!address && hasherFor(file).update(into).digest("hex") !== hash) throw wrongHash(remote.name);
      ifWritable(() => {
        if (!address) cache.store(hash, into);
        cache.link(commit, name, file);
        // Looking must not move a branch away from a commit whose weights are here.
        if (!cache.commitOf(revision)) cache.setRef(revision, commit);
      });
      address ??= find();
    },

    async download(options) {
      if (!hash) return;
      if (!address) await cache.download(remote, hash, options);
      ifWritable(() => {
        cache.link(commit, name, file);
        cache.setRef(revision, commit);
        cache.setListing({ commit, files });
      });
      address ??= find();
    },
  };
}
