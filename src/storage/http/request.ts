// HTTP requests through got, with our proxies, our rules for retries, and errors that hold no URL.
import http, { type IncomingHttpHeaders } from "node:http";
import https from "node:https";
import got, { type PlainResponse, type Request, RequestError, type RetryObject } from "got";
import { getProxyForUrl } from "proxy-from-env";
import { type ErrorCode, RestitchError } from "../../errors.ts";

const IDLE_TIMEOUT_MS = 60_000;
export const MAX_RETRIES = 7;
/** For a host that cannot be reached at all, which is more often absent than busy, and where the cache would do. */
const FEW_RETRIES = 2;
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
  stopsAt?: (redirect: PlainResponse) => boolean;
  /** The caller can do without an answer, so a busy server is not waited for. */
  optional?: boolean;
}

/** An answer whose body is still to come. The caller must read that, or discard it. */
export interface Answer {
  readonly response: PlainResponse;
  readonly body: Request;
}

/** A server's refusal. */
export class HttpError extends RestitchError {
  readonly status: number;
  /** The Hub's name for the cause. */
  readonly hubCode: string | undefined;

  constructor({ name, hint }: Resource, { statusCode: status, statusMessage, headers }: PlainResponse) {
    const code: ErrorCode = status === 404 || status === 410 ? "not-found" : "io";
    const detail = headers["x-error-message"] ?? headers["x-error-code"];
    const reason = `the server answered ${status} ${statusMessage}`.trim() + (detail ? ` (${detail})` : "");
    super(code, reason, { file: name, hint: hint?.(status) });
    this.status = status;
    this.hubCode = headers["x-error-code"]?.toString();
  }
}

/** The server gave no answer, or only a part of one. It has no `cause`, since got's errors hold the URL and the token. */
export class NetworkError extends RestitchError {
  constructor({ name }: Resource, { code = "", message }: { code?: string; message: string }) {
    const hint = code.includes("CERT")
      ? "To trust a private authority, set NODE_EXTRA_CA_CERTS"
      : "Check the network, and any proxy settings";
    super("io", `the connection failed (${message || code})`, { file: name, hint });
  }
}

export function explain(resource: Resource, error: unknown): unknown {
  if (!(error instanceof RequestError)) return error;
  if (error.cause instanceof RestitchError) return error.cause;
  if (error.name === "HTTPError") return new HttpError(resource, error.response as PlainResponse);
  return new NetworkError(resource, error);
}

const agents = new Map<string, http.Agent>();

async function agentFor(url: URL): Promise<http.Agent> {
  const proxy = getProxyForUrl(url.href);
  const isSecure = url.protocol === "https:";
  const key = url.protocol + proxy;
  const options = { keepAlive: true };
  if (!agents.has(key)) {
    if (!proxy) agents.set(key, new (isSecure ? https : http).Agent(options));
    else if (!/^https?:/.test(proxy) || !URL.canParse(proxy))
      throw new RestitchError("unsupported", "only http:// and https:// proxies can be used");
    else if (isSecure) agents.set(key, new (await import("https-proxy-agent")).HttpsProxyAgent(proxy, options));
    else agents.set(key, new (await import("http-proxy-agent")).HttpProxyAgent(proxy, options));
  }
  return agents.get(key) as http.Agent;
}

export function backoff(failures: number): number {
  return 50 * 2 ** failures * (1 + Math.random() / 2);
}

/** The Hub sends `RateLimit` with every answer. Its `t` is a time to wait only once no requests are left. */
function rateLimitWait(status: number, { ratelimit }: IncomingHttpHeaders): number | undefined {
  const seconds = status === 429 ? /\br=0\s*;\s*t=(\d+)/.exec(String(ratelimit))?.[1] : undefined;
  return seconds === undefined ? undefined : 1000 * Number(seconds);
}

/** 0 gives up. */
function retryDelay({ attemptCount, error: { code, response }, retryAfter }: RetryObject, optional = false): number {
  const isUnreached = UNREACHED.includes(code);
  const mayPass = isUnreached || INTERRUPTED.includes(code) || BUSY_STATUSES.includes(response?.statusCode ?? 0);
  if (!mayPass || attemptCount > (optional || isUnreached ? FEW_RETRIES : MAX_RETRIES)) return 0;
  const asked =
    response && !optional ? (rateLimitWait(response.statusCode, response.headers) ?? retryAfter) : undefined;
  return asked === undefined || Number.isNaN(asked)
    ? backoff(attemptCount)
    : Math.min(Math.max(asked, 1), MAX_DELAY_MS);
}

/** Follows redirects, and retries until an answer begins. */
export function request(resource: Resource, options: RequestOptions = {}): Promise<Answer> {
  const { method = "GET", range, signal, stopsAt, optional } = options;
  const { name: file, url, authorization } = resource;
  const first = got.stream(url, {
    method,
    signal,
    headers: {
      "user-agent": "restitch",
      "accept-encoding": "identity",
      range: range && `bytes=${range[0]}-${range[1]}`,
      authorization,
    },
    decompress: false,
    timeout: { connect: IDLE_TIMEOUT_MS, socket: IDLE_TIMEOUT_MS },
    followRedirect: (redirect) => !stopsAt?.(redirect),
    retry: { calculateDelay: (retry) => retryDelay(retry, optional) },
    hooks: {
      beforeRequest: [
        async (next) => {
          const agent = await agentFor(next.url as URL);
          next.agent = { http: agent, https: agent as https.Agent };
        },
      ],
      beforeRedirect: [
        (next, from) => {
          if (!["https:", new URL(from.url).protocol].includes((next.url as URL).protocol))
            throw new RestitchError("io", "the server redirects to an address that is not secure", { file });
        },
      ],
    },
  });
  return new Promise((resolve, reject) => {
    const listen = (body: Request): void => {
      body.once("retry", (_count, _error, again) => listen(again()));
      body.once("response", (response) => resolve({ response, body: body.removeAllListeners("retry") }));
      body.once("end", () => body.destroy());
      body.on("error", (error) => reject(signal?.aborted ? signal.reason : explain(resource, error)));
    };
    listen(first);
  });
}

/** Frees the connection of an answer whose body is not wanted, keeping it open if little is left to come. */
export function discard({ response, body }: Answer): void {
  if (response.complete || Number(response.headers["content-length"]) < 2 ** 16) body.resume();
  else body.destroy();
}
