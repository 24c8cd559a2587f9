// Any web server, as a storage that is only read. It has no listing, so a folder is found by its well-known names.

import querystring from "node:querystring";
import { getOrInsert } from "../../collections.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { Place } from "../place.ts";
import { READ_ONLY, type ReadOnlyStorage, type UsualNames } from "../read-only.ts";
import type { FileInfo, Storage } from "../storage.ts";
import { versionOf } from "./latest-request.ts";
import { extentOf, remoteBytes } from "./ranges.ts";
import { discard, HttpError, type Resource, request } from "./request.ts";

const NO_LISTING = "a web server cannot list a folder, so files were looked for under their usual names only";
const FOLDER: FileInfo = { kind: "folder", size: 0 };

/** The place at a URL. Its query and its password go with every request, and into no message. */
export function locateOnWeb(address: string, names: UsualNames): Place {
  if (!URL.canParse(address)) throw new RestitchError("invalid", "the URL is malformed");
  const { origin, pathname, search, username, password } = new URL(address);
  const root = (origin + pathname).replace(/\/+$/, "");
  const credentials = Buffer.from(querystring.unescape(`${username}:${password}`)).toString("base64");
  const resourceAt = (path: string): Resource => {
    // The root is encoded as the user gave it. Names below it come from indexes.
    const below = path.startsWith(root) ? path.slice(root.length) : "";
    const url = path.slice(0, path.length - below.length) + below.replace(/[^/]+/g, encodeURIComponent) + search;
    return { name: path, url, authorization: username ? `Basic ${credentials}` : undefined };
  };
  return new Place(webStorage(resourceAt, names), root);
}

/** Asks for one byte, because a signed URL is often not valid for HEAD. */
async function describe(resource: Resource): Promise<FileInfo | undefined> {
  const answer = await request(resource, { range: [0, 0] });
  discard(answer);
  const { response } = answer;
  // A page is a folder's index, or stands in for a missing file.
  if (response.headers["content-type"]?.startsWith("text/html")) return undefined;
  const { size } = extentOf(response);
  const modified = Date.parse(response.headers["last-modified"] ?? "") || undefined;
  if (size !== undefined) return { kind: "file", size, version: versionOf(response), modified };
  throw new RestitchError("unsupported", "the server does not say how large it is", { file: resource.name });
}

function webStorage(resourceAt: (path: string) => Resource, { marks, others, folderNamedBy }: UsualNames): Storage {
  const answers = new Map<string, Promise<FileInfo | HttpError | undefined>>();
  const warnings: string[] = [];

  /** Object stores answer 403 for what is not there, so that is given back, to be judged with the other answers. */
  const probe = (path: string): Promise<FileInfo | HttpError | undefined> =>
    getOrInsert(answers, path, () =>
      describe(resourceAt(path)).catch((error) => {
        if (error instanceof HttpError && error.status === 416) return { kind: "file" as const, size: 0 };
        if (error instanceof HttpError && error.status === 403) return error;
        if (error.code === "not-found") return undefined;
        throw error;
      }),
    );
  const filesAmong = async (folder: string, names: readonly string[]): Promise<Map<string, FileInfo>> => {
    const found = await mapConcurrently(names, (name) => probe(`${folder}/${name}`));
    return new Map(
      found.flatMap((info, index) => (info && !(info instanceof HttpError) ? [[names[index], info]] : [])),
    );
  };

  const storage: ReadOnlyStorage = {
    ...READ_ONLY,
    warnings,
    canonical: async (path) => path,
    open: (path, { size, version }) => remoteBytes({ ...resourceAt(path), size, version }),

    async stat(path) {
      const own = await probe(path);
      if (own && !(own instanceof HttpError) && own.size > 0) return own;
      if ((await filesAmong(path, marks)).size > 0) return FOLDER;
      if (own instanceof HttpError) throw own;
      if (!own) warnings[0] = NO_LISTING;
      return own;
    },

    async list(path) {
      warnings[0] = NO_LISTING;
      const found = await filesAmong(path, [...marks, ...others]);
      for (const name of [...found.keys()]) {
        const folder = await folderNamedBy?.(new Place(storage, `${path}/${name}`));
        if (folder) found.set(folder, FOLDER);
      }
      return found;
    },
  };
  return storage;
}
