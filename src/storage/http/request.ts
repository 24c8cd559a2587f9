// HTTP requests: proxies, redirects, timeouts and retries.
import http, { type IncomingMessage } from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { getProxyForUrl } from "proxy-from-env";
import { type ErrorCode, RestitchError } from "../../errors.ts";

const MAX_REDIRECTS = 10;
const IDLE_TIMEOUT_MS = 60_000;
const MAX_RETRIES = 7;
/** A host that cannot be reached at all is more often absent than busy. */
const MAX_RETRIES_UNREACHED = 2;
const FIRST_DELAY_MS = 100;
const MAX_DELAY_MS = 300_000;
const BUSY_STATUSES = [408, 429, 500, 502, 503, 504];
const UNREACHED = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "ENETUNREACH", "EHOSTUNREACH"];
const INTERRUPTED = ["ECONNRESET", "ECONNABORTED", "EPIPE", "ETIMEDOUT"];

/** Something to fetch. */
export interface Resource {
  /** What messages call it. The URL may hold secrets, so it is never shown. */
  readonly name: string;
  readonly url: string;
  /** Sent to the origin of `url`, and never to another that it redirects to. */
  readonly authorization?: string;
  /** What to try after a refusal. */
  readonly hint?: (status: number) => string | undefined;
}

export interface RequestOptions {
  method?: "GET" | "HEAD";
  /** The first and the last byte. */
  range?: readonly [number, number];
  signal?: AbortSignal;
  /** Says which redirects are an answer in themselves. */
  stopsAt?: (redirect: IncomingMessage) => boolean;
}

/** A server's refusal. */
export class HttpError extends RestitchError {
  readonly status: number;
  /** How long it asked us to wait. */
  readonly waitMs: number | undefined;

  constructor({ name, hint }: Resource, { statusCode: status = 0, statusMessage, headers }: IncomingMessage) {
    const code: ErrorCode = status === 404 || status === 410 ? "not-found" : "io";
    const detail = headers["x-error-message"] ?? headers["x-error-code"];
    const reason = `the server answered ${status} ${statusMessage}`.trim() + (detail ? ` (${detail})` : "");
    super(code, reason, { file: name, hint: hint?.(status) });
    this.status = status;
    const after = headers["retry-after"] ?? /\bt=(\d+)/.exec(String(headers.ratelimit))?.[1] ?? "";
    const wait = /^\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - Date.now();
    this.waitMs = Number.isNaN(wait) ? undefined : Math.max(0, wait);
  }
}

/** The server gave no answer, or only a part of one. */
export class NetworkError extends RestitchError {
  readonly systemCode: string;

  constructor({ name }: Resource, cause: unknown) {
    const { code = "", message } = cause as NodeJS.ErrnoException;
    const hint = code.includes("CERT")
      ? "To trust a private authority, set NODE_EXTRA_CA_CERTS"
      : "Check the network, and any proxy settings";
    super("io", `the connection failed (${message || code})`, { file: name, hint, cause });
    this.systemCode = code;
  }
}

const agents = new Map<string, http.Agent>();

async function agentFor(url: URL): Promise<http.Agent> {
  const proxy = getProxyForUrl(url.href);
  const isSecure = url.protocol === "https:";
  const key = url.protocol + proxy;
  const options = { keepAlive: true };
  if (!agents.has(key)) {
    if (!proxy) agents.set(key, new (isSecure ? https : http).Agent(options));
    else if (!/^https?:/.test(proxy))
      throw new RestitchError("unsupported", "only http:// and https:// proxies can be used");
    else if (isSecure) agents.set(key, new (await import("https-proxy-agent")).HttpsProxyAgent(proxy, options));
    else agents.set(key, new (await import("http-proxy-agent")).HttpProxyAgent(proxy, options));
  }
  return agents.get(key) as http.Agent;
}

async function exchange(
  resource: Resource,
  url: URL,
  { method, range, signal }: RequestOptions,
): Promise<IncomingMessage> {
  const { authorization } = resource;
  const headers = {
    "user-agent": "restitch",
    "accept-encoding": "identity",
    ...(range && { range: `bytes=${range[0]}-${range[1]}` }),
    ...(authorization && url.origin === new URL(resource.url).origin && { authorization }),
  };
  const agent = await agentFor(url);
  return new Promise((resolve, reject) => {
    const options = { method, headers, agent, signal, timeout: IDLE_TIMEOUT_MS };
    const outgoing = (url.protocol === "https:" ? https : http).request(url, options, resolve);
    outgoing.on("timeout", () => outgoing.destroy(Object.assign(new Error("it timed out"), { code: "ETIMEDOUT" })));
    outgoing.on("error", (error) => reject(new NetworkError(resource, error))).end();
  });
}

/** Frees the connection of a response whose body is not wanted, keeping it open if little is left to come. */
export function discard(response: IncomingMessage): void {
  response.on("error", () => {});
  if (response.complete || Number(response.headers["content-length"]) < 2 ** 16) response.resume();
  else response.destroy();
}

/** One attempt, through any redirects. The caller must read the response's body, or discard it. */
export async function request(resource: Resource, options: RequestOptions = {}): Promise<IncomingMessage> {
  const file = resource.name;
  let url = new URL(resource.url);
  for (let redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
    const response = await exchange(resource, url, options);
    const { statusCode: status = 0, headers } = response;
    const isRedirect = status >= 300 && status < 400 && headers.location !== undefined;
    if (status < 300 || (isRedirect && options.stopsAt?.(response))) return response;
    discard(response);
    if (!isRedirect) throw new HttpError(resource, response);
    const next = URL.canParse(headers.location as string, url.href)
      ? new URL(headers.location as string, url)
      : undefined;
    if (!next || (next.protocol !== "https:" && next.protocol !== url.protocol)) {
      throw new RestitchError("io", "the server redirects to an address that is not secure", { file });
    }
    url = next;
  }
  throw new RestitchError("io", `the server redirects more than ${MAX_REDIRECTS} times`, { file });
}

export async function* bodyOf(resource: Resource, response: IncomingMessage): AsyncGenerator<Buffer> {
  try {
    yield* response;
  } catch (error) {
    throw new NetworkError(resource, error);
  }
}

function retriesFor(error: unknown): number {
  if (error instanceof HttpError) return BUSY_STATUSES.includes(error.status) ? MAX_RETRIES : 0;
  if (!(error instanceof NetworkError)) return 0;
  if (UNREACHED.includes(error.systemCode)) return MAX_RETRIES_UNREACHED;
  return INTERRUPTED.includes(error.systemCode) ? MAX_RETRIES : 0;
}

/** Repeats an attempt after passing faults, with backoff. One that gets somewhere says so, and the count starts again. */
export async function withRetries<T>(
  attempt: (progressed: () => void) => Promise<T>,
  signal?: AbortSignal,
): Promise<T> {
  let failures = 0;
  const progressed = (): void => {
    failures = 0;
  };
  for (;;) {
    try {
      return await attempt(progressed);
    } catch (error) {
      signal?.throwIfAborted();
      if (failures >= retriesFor(error)) throw error;
      const backoff = FIRST_DELAY_MS * 2 ** failures++ * (1 + Math.random() / 2);
      const asked = error instanceof HttpError ? error.waitMs : undefined;
      await sleep(Math.min(asked ?? backoff, MAX_DELAY_MS), undefined, { signal }).catch(() =>
        signal?.throwIfAborted(),
      );
    }
  }
}
