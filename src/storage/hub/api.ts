// What is asked of the Hub: which commit a revision means, and which files that holds.
import type { IncomingHttpHeaders, IncomingMessage } from "node:http";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { fetchText } from "../http/ranges.ts";
import { discard, HttpError, type Resource, request } from "../http/request.ts";
import { isJsonObject, type JsonObject, parseJsonObject } from "../json.ts";
import type { HubSettings } from "./settings.ts";

export const COMMIT = /^[0-9a-f]{40}$/;
const HASH = /^[0-9a-f]{40}([0-9a-f]{24})?$/;
/** How a mirror says that it does not serve `/tree`. */
const NO_TREE = [400, 403, 404, 405, 501];

export interface Repository {
  readonly type: "models" | "datasets" | "spaces";
  /** `org/name` */
  readonly id: string;
}

/** Its path in a URL, where models have no prefix. */
export function pathOf({ type, id }: Repository): string {
  return type === "models" ? id : `${type}/${id}`;
}

export interface HubFile {
  readonly size: number;
  /** SHA-256 for a large file, and git's SHA-1 for a small one. Unknown for a file that was found in the cache. */
  readonly hash?: string;
  /** Set where a mirror lists the file and does not hold it. Only a job that opens it fails. */
  readonly absence?: HttpError;
}

export interface Revision {
  readonly commit: string;
  /** By their paths in the repository. */
  readonly files: ReadonlyMap<string, HubFile>;
}

/** Whether a path stays inside the folder that it is joined to. */
export function isPlainPath(file: string): boolean {
  return !/[\\\0]/.test(file) && file.split("/").every((part) => !/^\.{0,2}$/.test(part));
}

function resource({ endpoint, token }: HubSettings, name: string, route: string): Resource {
  const hint = (status: number): string | undefined => {
    if (status === 404) return "Check the model's name and revision";
    if (status === 429) return token ? "Try again later" : "Try again later, or set HF_TOKEN for a higher limit";
    if (status !== 401 && status !== 403) return undefined;
    return token
      ? "Check the name, that HF_TOKEN is valid, and that its account has access to the model"
      : "Check the name; a private or gated model needs HF_TOKEN";
  };
  return { name, url: endpoint + route, authorization: token && `Bearer ${token}`, hint };
}

export function fileResource(settings: HubSettings, repository: Repository, commit: string, file: string): Resource {
  const route = `/${pathOf(repository)}/resolve/${commit}/${file.replace(/[^/]+/g, encodeURIComponent)}`;
  return resource(settings, `hf://${pathOf(repository)}@${commit}/${file}`, route);
}

/** `name` is for messages. With `optional`, a busy Hub is not waited for. */
export async function fetchRevision(
  settings: HubSettings,
  repository: Repository,
  revision: string,
  { name, optional }: { name: string; optional: boolean },
): Promise<Revision> {
  const api = (route: string): Resource =>
    resource(settings, name, `/api/${repository.type}/${repository.id}/${route}`);
  const { text } = await fetchText(api(`revision/${encodeURIComponent(revision)}?blobs=true`), { optional });
  const { sha: commit, siblings } = parseJsonObject(text, name);
  if (typeof commit !== "string" || !COMMIT.test(commit)) throw unexpectedAnswer(name);
  const listed =
    (await fetchTree(api(`tree/${commit}?recursive=true`), optional)) ??
    objectsIn(siblings, name).map((it) => ({ ...it, path: it.rfilename, oid: it.blobId }) as JsonObject);
  const files = await mapConcurrently(listed, async ({ path, size, oid, lfs }) => {
    if (typeof path !== "string" || !isPlainPath(path)) {
      const reason = `the file name ${JSON.stringify(path)} points outside the repository`;
      throw new RestitchError("damaged", reason, { file: name });
    }
    const file = isJsonObject(lfs) ? hubFile(lfs.size ?? size, lfs.oid ?? lfs.sha256) : hubFile(size, oid);
    return [path, file ?? (await describe(fileResource(settings, repository, commit, path)))] as const;
  });
  return { commit, files: new Map(files) };
}

/** Every file, where a revision's own list, `siblings`, may be cut short. Some mirrors have only that. */
async function fetchTree(first: Resource, optional: boolean): Promise<JsonObject[] | undefined> {
  const files: JsonObject[] = [];
  for (let url: string | undefined = first.url; url; ) {
    const page: { text: string; headers: IncomingHttpHeaders } | undefined = await fetchText(
      { ...first, url },
      { optional },
    ).catch((error) => {
      if (url === first.url && error instanceof HttpError && NO_TREE.includes(error.status)) return undefined;
      throw error;
    });
    if (!page) return undefined;
    const { entries } = parseJsonObject(`{"entries":${page.text}}`, first.name);
    files.push(...objectsIn(entries, first.name).filter(({ type }) => type === "file"));
    // Only the query is taken, since a mirror passes on links to the Hub itself, where its token must not go.
    const query: string | undefined = /<[^>?]*(\?[^>]*)>\s*;\s*rel="?next/.exec(String(page.headers.link))?.[1];
    if (!query && /rel="?next/.test(String(page.headers.link))) throw unexpectedAnswer(first.name);
    url = query && first.url.replace(/\?.*/, () => query);
  }
  return files;
}

function objectsIn(list: unknown, name: string): JsonObject[] {
  if (Array.isArray(list) && list.every(isJsonObject)) return list;
  throw unexpectedAnswer(name);
}

function unexpectedAnswer(file: string, reason = "the server's answer does not describe a model"): RestitchError {
  return new RestitchError("io", reason, { file, hint: "Check HF_ENDPOINT" });
}

export function hubFile(size: unknown, hash: unknown): HubFile | undefined {
  return Number.isSafeInteger(size) && HASH.test(String(hash))
    ? { size: size as number, hash: String(hash) }
    : undefined;
}

/** Mirrors, and gated models, list names alone. The redirect to a large file's content has its size and hash. */
async function describe(file: Resource): Promise<HubFile> {
  const stopsAt = ({ headers }: IncomingMessage): boolean => "x-linked-etag" in headers && "x-linked-size" in headers;
  const hint = (status: number): string | undefined =>
    status === 404 ? "The server lists the file and does not hold it: check HF_ENDPOINT" : file.hint?.(status);
  const answer = await request({ ...file, hint }, { method: "HEAD", stopsAt }).catch((error) =>
    error instanceof HttpError && error.status === 404 ? error : Promise.reject(error),
  );
  if (answer instanceof HttpError) return { size: 0, absence: answer };
  discard(answer);
  const { headers } = answer.response;
  const hash = String(headers["x-linked-etag"] ?? headers.etag).replace(/^W\/|"/g, "");
  const found = hubFile(Number(headers["x-linked-size"] ?? headers["content-length"]), hash);
  if (found) return found;
  throw unexpectedAnswer(file.name, "the server does not give its size and hash");
}
