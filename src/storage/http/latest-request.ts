import type { ClientRequest, IncomingMessage } from "node:http";
import type { RangeRequest } from "../../tensor/source.ts";

/** Stores accept a signature for five minutes at least. */
const LIFETIME_MS = 240_000;

export function versionOf({ headers }: Pick<IncomingMessage, "headers">): string | undefined {
  return headers.etag?.replace(/^W\//, "") ?? headers["last-modified"];
}

/** Keeps the latest request for one file whose answer was sound, for `Connections` to repeat. */
export class LatestRequest {
  #request: RangeRequest | undefined;
  #expires = 0;

  note(answer: IncomingMessage & { req?: ClientRequest }, size: number): void {
    if (!answer.req || answer.statusCode !== 206) return;
    const { protocol, path } = answer.req;
    const headers = { ...answer.req.getHeaders() } as RangeRequest["headers"];
    this.#request = { origin: `${protocol}//${headers.host}`, path, headers, size, version: versionOf(answer) };
    this.#expires = Date.now() + LIFETIME_MS;
  }

  readonly get = (): RangeRequest | undefined => (Date.now() < this.#expires ? this.#request : undefined);
}
