// An S3 server in memory, on loopback, that keeps the rules that Amazon documents. It checks no signatures.
import { createHash, randomUUID } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import type { AddressInfo } from "node:net";
import { BUCKET } from "./server.ts";

const MIN_PART_BYTES = 5 * 2 ** 20;
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'" };

const escaped = (text) => String(text).replace(/[&<>"']/g, (it) => `&#${it.charCodeAt(0)};`);
const unescaped = (text) =>
  text.replace(/&(#?\w+);/g, (_, it) => ENTITIES[it] ?? String.fromCharCode(`0${it.slice(1)}`));
const inside = (text, name) =>
  [...String(text).matchAll(new RegExp(`<${name}>(.*?)</${name}>`, "gs"))].map((it) => it[1]);
const field = (text, name) => unescaped(inside(text, name)[0] ?? "");
const unquoted = (tag) => tag.replaceAll('"', "");
const md5 = (bytes) => createHash("md5").update(bytes).digest("hex");

function element(name, value) {
  if (value === undefined) return "";
  if (Array.isArray(value)) return value.map((each) => element(name, each)).join("");
  const content =
    typeof value === "object"
      ? Object.entries(value)
          .map((it) => element(...it))
          .join("")
      : escaped(value);
  return `<${name}>${content}</${name}>`;
}

const xml = (name, value, status = 200) => ({
  status,
  headers: { "content-type": "application/xml" },
  body: `<?xml version="1.0" encoding="UTF-8"?>${element(name, value)}`,
});
export const refusal = (status, Code, Message = Code) => xml("Error", { Code, Message }, status);

const stored = (bytes, metadata = {}, etag = md5(bytes)) => ({ bytes, metadata, etag: `"${etag}"`, time: new Date() });
const summary = ({ bytes, etag, time }) => ({ Size: bytes.length, ETag: etag, LastModified: time.toISOString() });
const metadataOf = (headers) =>
  Object.fromEntries(Object.entries(headers).filter(([name]) => name.startsWith("x-amz-meta-")));

function rangeOf(header, size) {
  const [, first, last] = /^bytes=(\d*)-(\d*)$/.exec(header ?? "") ?? [];
  if (first === undefined) return undefined;
  return first === ""
    ? [Math.max(0, size - last), size]
    : [Number(first), last === "" ? size : Math.min(size, Number(last) + 1)];
}

export async function startMemoryS3() {
  const [objects, uploads] = [new Map(), new Map()];
  const store = {
    objects,
    uploads,
    /** Sees each request first. It may give an answer of its own, and calls `act` to have the request carried out. */
    intercept: undefined,
    put: (key, bytes) => objects.set(key, stored(Buffer.from(bytes))),
  };

  function checkConditions(key, { "if-match": match, "if-none-match": noneMatch }) {
    const object = objects.get(key);
    if (match && !object) throw refusal(404, "NoSuchKey");
    if (match && match !== "*" && unquoted(match) !== unquoted(object.etag)) throw refusal(412, "PreconditionFailed");
    if (noneMatch && object) throw refusal(412, "PreconditionFailed");
  }

  function remove(key) {
    if (!objects.delete(key)) return;
    for (const upload of uploads.values()) if (upload.key === key) upload.isOvertaken = true;
  }

  function list(query) {
    const [prefix, delimiter] = [query.get("prefix") ?? "", query.get("delimiter")];
    const after = query.get("continuation-token") ?? query.get("start-after") ?? "";
    const folderOf = (key) => {
      const at = delimiter ? key.indexOf(delimiter, prefix.length) : -1;
      return at < 0 ? undefined : key.slice(0, at + delimiter.length);
    };
    const keys = [...objects.keys()].filter((key) => key.startsWith(prefix));
    const names = [...new Set(keys.map((key) => folderOf(key) ?? key))].filter((name) => name > after).sort();
    const page = names.slice(0, Math.min(1000, query.get("max-keys") ?? 1000));
    const IsTruncated = page.length < names.length;
    return xml("ListBucketResult", {
      Name: BUCKET,
      Prefix: prefix,
      KeyCount: page.length,
      IsTruncated,
      NextContinuationToken: IsTruncated ? page.at(-1) : undefined,
      Contents: page.filter((name) => !folderOf(name)).map((Key) => ({ Key, ...summary(objects.get(Key)) })),
      CommonPrefixes: page.filter(folderOf).map((Prefix) => ({ Prefix })),
    });
  }

  function onBucket({ method, query }) {
    if (method === "HEAD") return {};
    if (method === "GET" && query.has("list-type")) return list(query);
    return refusal(501, "NotImplemented");
  }

  function onUpload({ method, key, query, headers, body }) {
    const id = query.get("uploadId");
    const upload = uploads.get(id);
    if (upload?.key !== key) return refusal(404, "NoSuchUpload");
    if (method === "DELETE") {
      uploads.delete(id);
      return { status: 204 };
    }
    if (method === "GET") {
      const Part = [...upload.parts]
        .sort(([a], [b]) => a - b)
        .map(([PartNumber, part]) => ({ PartNumber, ...summary(part) }));
      return xml("ListPartsResult", { Bucket: BUCKET, Key: key, UploadId: id, IsTruncated: false, Part });
    }
    if (method === "PUT") {
      const part = stored(body);
      upload.parts.set(Number(query.get("partNumber")), part);
      return { headers: { etag: part.etag } };
    }
    // Once a key is deleted, an upload that began earlier cannot be completed on a condition, and must be sent again.
    if (upload.isOvertaken && (headers["if-none-match"] || headers["if-match"])) {
      uploads.delete(id);
      return headers["if-match"] ? refusal(404, "NoSuchKey") : refusal(409, "ConditionalRequestConflict");
    }
    checkConditions(key, headers);
    const parts = inside(body, "Part").map((each) => {
      const part = upload.parts.get(Number(field(each, "PartNumber")));
      if (!part || unquoted(part.etag) !== unquoted(field(each, "ETag"))) throw refusal(400, "InvalidPart");
      return part;
    });
    if (parts.length === 0) return refusal(400, "MalformedXML");
    if (parts.slice(0, -1).some(({ bytes }) => bytes.length < MIN_PART_BYTES)) return refusal(400, "EntityTooSmall");
    const etag = `${md5(Buffer.from(parts.map((part) => unquoted(part.etag)).join(""), "hex"))}-${parts.length}`;
    objects.set(key, stored(Buffer.concat(parts.map(({ bytes }) => bytes)), upload.metadata, etag));
    uploads.delete(id);
    return xml("CompleteMultipartUploadResult", { Bucket: BUCKET, Key: key, ETag: `"${etag}"` });
  }

  function onObject({ method, key, query, headers, body }) {
    if (method === "POST" && query.has("uploads")) {
      const UploadId = randomUUID();
      uploads.set(UploadId, { key, parts: new Map(), metadata: metadataOf(headers), time: new Date() });
      return xml("InitiateMultipartUploadResult", { Bucket: BUCKET, Key: key, UploadId });
    }
    if (method === "PUT") {
      checkConditions(key, headers);
      const from = headers["x-amz-copy-source"];
      const source = from && objects.get(decodeURIComponent(from).replace(/^\/?[^/]+\//, ""));
      if (from && !source) return refusal(404, "NoSuchKey");
      const object = source ? stored(source.bytes, source.metadata) : stored(body, metadataOf(headers));
      objects.set(key, object);
      return source ? xml("CopyObjectResult", summary(object)) : { headers: { etag: object.etag } };
    }
    if (method === "DELETE") {
      checkConditions(key, { "if-match": headers["if-match"] });
      remove(key);
      return { status: 204 };
    }
    if (method === "POST") return refusal(501, "NotImplemented");
    if (!objects.has(key)) return refusal(404, "NoSuchKey");
    checkConditions(key, { "if-match": headers["if-match"] });
    const { bytes, metadata, etag, time } = objects.get(key);
    const own = { ...metadata, etag, "last-modified": time.toUTCString(), "content-type": "application/octet-stream" };
    if (["*", unquoted(etag)].includes(unquoted(headers["if-none-match"] ?? ""))) return { status: 304, headers: own };
    const [from, to] = rangeOf(headers.range, bytes.length) ?? [];
    if (from === undefined) return { headers: own, body: bytes };
    if (from >= to) return refusal(416, "InvalidRange");
    return {
      status: 206,
      headers: { ...own, "content-range": `bytes ${from}-${to - 1}/${bytes.length}` },
      body: bytes.subarray(from, to),
    };
  }

  function answer(request) {
    const { bucket, key, query } = request;
    if (bucket !== BUCKET) return refusal(404, "NoSuchBucket");
    try {
      return (!key ? onBucket : query.has("uploadId") ? onUpload : onObject)(request);
    } catch (thrown) {
      if (thrown instanceof Error) throw thrown;
      return thrown;
    }
  }

  const server = http.createServer((incoming, outgoing) => {
    const chunks = [];
    incoming.on("data", (chunk) => chunks.push(chunk));
    incoming.on("end", async () => {
      const { method, headers, url } = incoming;
      const [, bucket, path, search] = /^\/([^/?]*)\/?([^?]*)\??(.*)$/s.exec(url);
      const [key, query] = [decodeURIComponent(path), new URLSearchParams(search)];
      const request = { method, bucket, key, query, headers, body: Buffer.concat(chunks) };
      const reply = (await store.intercept?.(request, () => answer(request))) || answer(request);
      const { status = 200, body = "" } = reply;
      // Node sends no body in answer to HEAD. Nor does S3, so such a refusal has a status and no code.
      outgoing.writeHead(status, { ...reply.headers, "content-length": Buffer.byteLength(body) }).end(body);
    });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const endpoint = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return Object.assign(store, { endpoint, stop: () => server.close().closeAllConnections() });
}
