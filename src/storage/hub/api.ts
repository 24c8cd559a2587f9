// What is asked of the Hub: which commit a revision means, and which files that holds.
import type { IncomingMessage } from "node:http";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { bodyOf, discard, type Resource, request, withRetries } from "../http/request.ts";
import { isJsonObject, parseJsonObject } from "../json.ts";
import type { HubSettings } from "./settings.ts";

export const COMMIT = /^[0-9a-f]{40}$/;
const HASH = /^[0-9a-f]{40}([0-9a-f]{24})?$/;

export interface HubFile {
  readonly size: number;
  /** SHA-256 for a large file, and git's SHA-1 for a small one. Unknown for a file that was found in the cache. */
  readonly hash?: string;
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

export function fileResource(settings: HubSettings, repository: string, commit: string, file: string): Resource {
  const route = `/${repository}/resolve/${commit}/${file.replace(/[^/]+/g, encodeURIComponent)}`;
  return resource(settings, `hf://${repository}@${commit}/${file}`, route);
}

export async function fetchRevision(
  settings: HubSettings,
  repository: string,
  revision: string,
  name: string,
): Promise<Revision> {
  const info = resource(
    settings,
    name,
    `/api/models/${repository}/revision/${encodeURIComponent(revision)}?blobs=true`,
  );
  const text = await withRetries(async () => {
    const chunks: Buffer[] = [];
    for await (const chunk of bodyOf(info, await request(info))) chunks.push(chunk);
    return Buffer.concat(chunks).toString();
  });
  const { sha: commit, siblings } = parseJsonObject(text, name);
  if (typeof commit !== "string" || !COMMIT.test(commit) || !Array.isArray(siblings) || !siblings.every(isJsonObject)) {
    throw new RestitchError("io", "the server's answer does not describe a model", {
      file: name,
      hint: "Check HF_ENDPOINT",
    });
  }
  const files = await mapConcurrently(siblings, async ({ rfilename: file, size, blobId, lfs }) => {
    if (typeof file !== "string" || !isPlainPath(file)) {
      throw new RestitchError("damaged", `the file name ${JSON.stringify(file)} points outside the repository`, {
        file: name,
      });
    }
    const listed = isJsonObject(lfs) ? hubFile(lfs.size ?? size, lfs.sha256) : hubFile(size, blobId);
    return [file, listed ?? (await describe(fileResource(settings, repository, commit, file)))] as const;
  });
  return { commit, files: new Map(files) };
}

function hubFile(size: unknown, hash: unknown): HubFile | undefined {
  return Number.isSafeInteger(size) && HASH.test(String(hash))
    ? { size: size as number, hash: String(hash) }
    : undefined;
}

/** Mirrors, and gated models, list names alone. The redirect to a large file's content has its size and hash. */
async function describe(file: Resource): Promise<HubFile> {
  const stopsAt = ({ headers }: IncomingMessage): boolean => "x-linked-etag" in headers && "x-linked-size" in headers;
  const response = await withRetries(() => request(file, { method: "HEAD", stopsAt }));
  discard(response);
  const { headers } = response;
  const hash = String(headers["x-linked-etag"] ?? headers.etag).replace(/^W\/|"/g, "");
  const found = hubFile(Number(headers["x-linked-size"] ?? headers["content-length"]), hash);
  if (found) return found;
  throw new RestitchError("io", "the server does not give its size and hash", {
    file: file.name,
    hint: "Check HF_ENDPOINT",
  });
}
