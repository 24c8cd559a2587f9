// Reads ranges of a file on a web server, resuming where a connection is cut.
import type { IncomingHttpHeaders, IncomingMessage } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { getProxyForUrl } from "proxy-from-env";
import { RestitchError } from "../../errors.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { cutShort } from "../bytes.ts";
import { LatestRequest, versionOf } from "./latest-request.ts";
import {
  backoff,
  discard,
  explain,
  MAX_RETRIES,
  NetworkError,
  type RequestOptions,
  type Resource,
  request,
} from "./request.ts";

/** About what arrives in the time that another request takes. */
const CHEAP_GAP = 2 ** 18;
/** A server that ignores ranges sends a file from its start. This much of that is read through. */
const MAX_SKIPPED = 2 ** 24;
/** The Hub's CDN refuses a request for more than 50 GB. */
const MAX_RANGE = 2 ** 30;

export interface RemoteFile extends Resource {
  readonly size: number;
  /** What `versionOf` must still give, where the URL does not settle the content. */
  readonly version?: string;
}

/** Where a response's body starts in the file, and the file's size if the server says. */
export function extentOf({ statusCode, headers }: IncomingMessage): { start: number; size: number | undefined } {
  const [, start, size] =
    statusCode === 206
      ? (/^bytes (\d+)-\d+\/(\d+)?/.exec(headers["content-range"] ?? "") ?? [])
      : ["", "0", headers["content-length"]];
  return { start: Number(start), size: size === undefined ? undefined : Number(size) };
}

function faultIn(
  file: RemoteFile,
  response: IncomingMessage,
  position: number,
  maxSkipped: number,
): RestitchError | undefined {
  const where = { file: file.name };
  const { start, size = file.size } = extentOf(response);
  if ((response.headers["content-encoding"] ?? "identity") !== "identity") {
    return new RestitchError("unsupported", "the server compresses it, so ranges of it cannot be read", where);
  }
  if (size !== file.size || (file.version !== undefined && (versionOf(response) ?? file.version) !== file.version)) {
    return new RestitchError("damaged", "the file changed after it was opened", { ...where, hint: "Try again" });
  }
  if (start <= position && position - start <= maxSkipped) return undefined;
  const hint = "Download the checkpoint, or serve it from a server that honours Range";
  return new RestitchError("unsupported", "the server does not send the range that was asked for", { ...where, hint });
}

/** Passes on the bytes from `position` to `end`, in order, each with its place in the file. */
export async function transfer(
  file: RemoteFile,
  position: number,
  end: number,
  take: (chunk: Buffer, position: number) => void,
  signal?: AbortSignal,
  latest?: LatestRequest,
): Promise<void> {
  if (end > file.size) throw cutShort(file.name, end, file.size);
  for (let next = position, stalls = 0; next < end; ) {
    const answer = await request(file, { range: [next, Math.min(end, next + MAX_RANGE) - 1], signal });
    const fault = faultIn(file, answer.response, next, end === file.size ? end : MAX_SKIPPED);
    if (fault) {
      discard(answer);
      throw fault;
    }
    if (latest && !getProxyForUrl(answer.response.url)) latest.note(answer.response, file.size);
    const from = next;
    let failure: NetworkError | undefined;
    try {
      let at = extentOf(answer.response).start;
      for await (const chunk of answer.body) {
        const wanted = chunk.subarray(next - at, end - at);
        at += chunk.length;
        if (wanted.length > 0) take(wanted, next);
        next += wanted.length;
        if (at > end) break;
      }
    } catch (error) {
      signal?.throwIfAborted();
      const explained = explain(file, error);
      if (!(explained instanceof NetworkError)) throw explained;
      failure = explained;
    }
    stalls = next > from ? 0 : stalls + 1;
    if (stalls > MAX_RETRIES) throw failure ?? new NetworkError(file, { message: "the answer ended early" });
    if (stalls > 0) await sleep(backoff(stalls));
  }
}

/** A small answer whose size is not known beforehand. One that is cut off is asked for again. */
export async function fetchText(
  resource: Resource,
  options: RequestOptions,
): Promise<{ text: string; headers: IncomingHttpHeaders }> {
  for (let failures = 1; ; failures++) {
    const { response, body } = await request(resource, options);
    try {
      return { text: await text(body), headers: response.headers };
    } catch (error) {
      if (failures > MAX_RETRIES) throw explain(resource, error);
      await sleep(backoff(failures));
    }
  }
}

export function remoteBytes(file: RemoteFile): ByteSource {
  const latest = new LatestRequest();
  return {
    latestRequest: latest.get,
    name: file.name,
    size: file.size,
    version: file.version,
    cheapGap: CHEAP_GAP,
    read(into, position) {
      const take = (chunk: Buffer, at: number): void => into.set(chunk, at - position);
      return transfer(file, position, position + into.length, take, undefined, latest);
    },
  };
}
