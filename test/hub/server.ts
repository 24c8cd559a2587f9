// Servers on loopback: one of plain files, and a Hub that sends large files to a second origin as the real one does.
import { createHash } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import https from "node:https";
import type { AddressInfo } from "node:net";
import path from "node:path";
import { onTestFinished, vi } from "vitest";
import { scratch } from "../support/scratch.ts";

const digest = (algorithm, ...parts) =>
  parts.reduce((hash, part) => hash.update(part), createHash(algorithm)).digest("hex");
const isLarge = (name) => /\.(safetensors|bin|distcp)$/.test(name);
const hashOf = (name, content) =>
  isLarge(name) ? digest("sha256", content) : digest("sha1", `blob ${content.length}\0`, content);

/** A `fault` sees each request first, and returns something true if it has answered. */
export async function serve(answer, tls = undefined) {
  const state = { url: "", requests: [], fault: undefined };
  const server = (tls ? https.createServer(tls) : http.createServer()).on("request", (request, response) => {
    state.requests.push({ method: request.method, url: request.url, ...request.headers });
    if (!state.fault?.(request, response)) answer(request, response);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  state.url = `${tls ? "https" : "http"}://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const close = () => void server.close().closeAllConnections();
  onTestFinished(close);
  return Object.assign(state, { close });
}

/** Honours `Range`. With `limit`, the connection is cut after so many bytes. */
export function send(request, response, content, { etag = digest("sha1", content), limit = content.length } = {}) {
  const [, first = 0, last = content.length - 1] = /(\d+)-(\d+)/.exec(request.headers.range ?? "")?.map(Number) ?? [];
  if (request.headers.range && first >= content.length) return response.writeHead(416).end();
  const body = content.subarray(first, last + 1);
  const range = request.headers.range && {
    "content-range": `bytes ${first}-${first + body.length - 1}/${content.length}`,
  };
  response.writeHead(range ? 206 : 200, { etag: `"${etag}"`, "content-length": body.length, ...range });
  if (body.length <= limit) response.end(body);
  else response.write(body.subarray(0, limit), () => response.socket.end());
  return response;
}

const pathOf = (request) => decodeURIComponent(new URL(request.url, "http://server").pathname);

export function serveFolder(folder, tls = undefined) {
  return serve((request, response) => {
    const file = path.join(folder, pathOf(request));
    if (fs.existsSync(file) && fs.statSync(file).isFile()) send(request, response, fs.readFileSync(file));
    else response.writeHead(404).end();
  }, tls);
}

export function filesIn(folder) {
  const names = fs.readdirSync(folder, { recursive: true, encoding: "utf8" });
  const files = names.filter((name) => fs.statSync(path.join(folder, name)).isFile());
  return new Map<string, Buffer>(files.map((name) => [name, fs.readFileSync(path.join(folder, name))]));
}

/** Two entries to a page. */
function sendTree(request, response, files) {
  const entries = [{ type: "directory", path: "empty", size: 0 }, ...files];
  const url = new URL(request.url, `http://${request.headers.host}`);
  const from = Number(url.searchParams.get("cursor"));
  url.searchParams.set("cursor", `${from + 2}`);
  if (from + 2 < entries.length) response.setHeader("link", `<${url}>; rel="next"`);
  response.end(JSON.stringify(entries.slice(from, from + 2)));
}

/** Also points the environment at it, and at empty caches. With `namesOnly` it lists files as a mirror does. */
export async function startHub({ namesOnly = false } = {}) {
  const revisions = new Map();
  const blobs = new Map();
  const cdn = await serve((request, response) => send(request, response, blobs.get(pathOf(request).slice(1))));
  const hub = await serve((request, response) => {
    const [, model, route, revision] = /^\/api\/(?:models\/)?(.+?)\/(revision|tree)\/(.+)$/.exec(pathOf(request)) ?? [];
    const [, owner, commit, name] = /^\/(.+?)\/resolve\/(\w+)\/(.+)$/.exec(pathOf(request)) ?? [];
    const found = revisions.get(`${model ?? owner}@${revision ?? commit}`);
    const content = found?.files.get(name);
    if (!found || (name && !content)) return response.writeHead(404).end();
    if (route === "tree") return namesOnly ? response.writeHead(404).end() : sendTree(request, response, found.tree);
    // The real Hub, too, cuts this list short.
    const siblings = found.tree.slice(0, namesOnly ? undefined : 1).map(({ path }) => ({ rfilename: path }));
    if (route) return response.end(JSON.stringify({ sha: found.sha, siblings }));
    const etag = hashOf(name, content);
    if (!isLarge(name)) return send(request, response, content, { etag });
    const linked = { "x-linked-etag": `"${etag}"`, "x-linked-size": content.length };
    response.writeHead(302, { location: `${cdn.url}/${etag}`, ...linked }).end();
  });

  const publish = (model, files: Map<string, Buffer>, branch = "main") => {
    const sha = digest("sha1", ...[...files].flat());
    const tree = Array.from(files, ([name, content]) => {
      const [size, oid] = [content.length, hashOf(name, content)];
      blobs.set(oid, content);
      return { type: "file", path: name, size, ...(isLarge(name) ? { oid: sha, lfs: { oid, size } } : { oid }) };
    });
    for (const revision of [branch, sha]) revisions.set(`${model}@${revision}`, { sha, files, tree });
    return sha;
  };

  const home = scratch();
  const inherited = Object.keys(process.env).filter((name) => /^(HF_|HUGGING|TRANSFORMERS_)|_proxy$/i.test(name));
  for (const name of inherited) vi.stubEnv(name, undefined);
  vi.stubEnv("HF_ENDPOINT", hub.url);
  vi.stubEnv("HF_HOME", `${home}/hf`);
  vi.stubEnv("RESTITCH_CACHE", `${home}/restitch`);
  onTestFinished(() => void vi.unstubAllEnvs());
  return { hub, cdn, blobs, publish, hubCache: `${home}/hf/hub`, importCache: `${home}/restitch/imports` };
}
