// A model on the Hugging Face Hub, at one commit, as a storage that is only read.
import { RestitchError } from "../../errors.ts";
import type { ByteSource, FileAddress } from "../../tensor/source.ts";
import { readAt } from "../descriptors.ts";
import { remoteBytes } from "../http/ranges.ts";
import { HttpError, NetworkError } from "../http/request.ts";
import { Place } from "../place.ts";
import { READ_ONLY, type ReadOnlyStorage } from "../read-only.ts";
import type { FileInfo } from "../storage.ts";
import { fetchRevision, fileResource, type HubFile, isPlainPath, type Revision } from "./api.ts";
import { hasherFor, ModelCache, wrongHash } from "./cache.ts";
import { type HubSettings, hubSettings } from "./settings.ts";

const ADDRESS = /^hf:\/\/(\w[\w.-]*(?:\/\w[\w.-]*)?)(?:@(refs\/(?:pr|convert)\/[^/]+|[^/]+))?(\/.*)?$/i;
const WEIGHTS = /\.(safetensors|bin|pt|pth|ckpt|distcp|pdparams)$/;

interface Model extends Revision {
  readonly settings: HubSettings;
  readonly cache: ModelCache;
  readonly repository: string;
  /** As the user gave it. */
  readonly revision: string;
}

/** The place at `hf://org/name[@revision][/path]`. The revision is settled now, so a push cannot mix two commits. */
export async function locateOnHub(address: string): Promise<Place> {
  const [, repository, given, inner = ""] = ADDRESS.exec(address) ?? [];
  const revision = given?.replace(/%2f/gi, "/") ?? "main";
  if (!repository || !isPlainPath(revision)) {
    throw new RestitchError("invalid", "it does not name a model", {
      file: address,
      hint: "Write hf://org/name[@revision][/path]",
    });
  }
  const root = address.slice(0, address.length - inner.length);
  const settings = hubSettings();
  const cache = new ModelCache(settings.cache, repository);
  const warnings: string[] = [];
  const found = settings.offline
    ? cache.revision(revision)
    : await fetchRevision(settings, repository, revision, root).catch((error) => {
        const isOutage = error instanceof NetworkError || (error instanceof HttpError && error.status >= 500);
        const cached = isOutage && cache.revision(revision);
        if (!cached) throw error;
        warnings.push(`the Hub could not be reached, so the cached files of commit ${cached.commit} were used`);
        return cached;
      });
  if (!found) {
    const hint = `Unset HF_HUB_OFFLINE, or download it to ${settings.cache} first`;
    throw new RestitchError("not-found", "it is not in the cache, and the Hub is turned off", { file: root, hint });
  }
  if (settings.offline && ![...found.files.keys()].some((name) => WEIGHTS.test(name))) {
    warnings.push("HF_HUB_OFFLINE is set, and the model's weights are not in the cache");
  }
  return new Place(hubStorage(root, { ...found, settings, cache, repository, revision }, warnings), address);
}

function hubStorage(root: string, model: Model, warnings: readonly string[]): ReadOnlyStorage {
  const { repository, commit, files } = model;
  const folder: FileInfo = { kind: "folder", size: 0, version: commit };
  const nameOf = (path: string): string => path.slice(root.length + 1);
  const isInside = (path: string): boolean => path === root || path.startsWith(`${root}/`);
  const listing = (path: string): Map<string, FileInfo> => {
    const prefix = path === root ? "" : `${nameOf(path)}/`;
    const found = new Map<string, FileInfo>();
    for (const [name, { size }] of isInside(path) ? files : []) {
      if (!name.startsWith(prefix)) continue;
      const [first, ...deeper] = name.slice(prefix.length).split("/");
      found.set(first, deeper.length > 0 ? folder : { kind: "file", size, version: commit });
    }
    return found;
  };
  return {
    ...READ_ONLY,
    warnings,
    list: async (path) => listing(path),
    open: (path) => hubBytes(model, nameOf(path)),
    canonical: async (path) => `hf://${repository}@${commit}${path.slice(root.length)}`,
    async stat(path) {
      const file = isInside(path) ? files.get(nameOf(path)) : undefined;
      if (file) return { kind: "file", size: file.size, version: commit };
      return path === root || listing(path).size > 0 ? folder : undefined;
    },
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
  const { size, hash } = file;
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
      if (address) readAt(address, into, position);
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
      });
      address ??= find();
    },
  };
}
