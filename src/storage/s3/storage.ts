import type { IncomingMessage } from "node:http";
import type { Readable } from "node:stream";
import { setTimeout } from "node:timers/promises";
import type { ListObjectsV2CommandOutput } from "@aws-sdk/client-s3";
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { LatestRequest } from "../http/latest-request.ts";
import type { FileInfo, PartSink, Storage } from "../storage.ts";
import { addressOf, type Connection, connect, explain, headObject, request, statusOf } from "./client.ts";
import { backoff } from "./retries.ts";
import { MIN_PART_BYTES, s3Uploads } from "./uploads.ts";

/** A request's latency is worth about this many bytes. */
const CHEAP_GAP = 2 ** 20;
const MAX_PAGE_KEYS = 1000;
const MAX_STALLED_READS = 6;
const FOLDER: FileInfo = { kind: "folder", size: 0 };

function fileInfo({ ETag, LastModified }: { ETag?: string; LastModified?: Date }, size = 0): FileInfo {
  return { kind: "file", size, version: ETag, modified: LastModified?.getTime() };
}

let shared: Promise<Storage> | undefined;

/** The one S3 storage of this process. Its paths are whole `s3://` URLs. */
export function sharedS3Storage(): Promise<Storage> {
  shared ??= connect().then(s3Storage);
  return shared;
}

export function s3Storage(connection: Connection, pageSize = MAX_PAGE_KEYS): Storage {
  const { sdk, client } = connection;
  const uploads = s3Uploads(connection);

  async function* pages(
    path: string,
    options: { Delimiter?: string; MaxKeys?: number },
  ): AsyncGenerator<[ListObjectsV2CommandOutput, string]> {
    const { Bucket, Key } = addressOf(path);
    const Prefix = Key && `${Key}/`;
    let ContinuationToken: string | undefined;
    do {
      const query = { Bucket, Prefix, ContinuationToken, MaxKeys: pageSize, ...options };
      const page = await request(path, () => client.send(new sdk.ListObjectsV2Command(query)));
      yield [page, Prefix];
      ContinuationToken = page.IsTruncated ? page.NextContinuationToken : undefined;
    } while (ContinuationToken);
  }

  const removeObject = (path: string): Promise<unknown> =>
    request(path, () => client.send(new sdk.DeleteObjectCommand(addressOf(path))));

  return {
    uploads,

    async stat(path) {
      const address = addressOf(path);
      if (!address.Bucket) return undefined;
      const head = address.Key && (await headObject(connection, path));
      // Some servers answer for a folder as if it were an empty object.
      if (head && (head.ContentLength || !/directory/.test(head.ContentType ?? "")))
        return fileInfo(head, head.ContentLength);
      // One key would do, but SeaweedFS counts empty folders against the limit and then reports that nothing follows.
      for await (const [{ Contents }] of pages(path, { MaxKeys: MAX_PAGE_KEYS })) if (Contents?.length) return FOLDER;
      return address.Key ? undefined : FOLDER;
    },

    async list(path) {
      const found = new Map<string, FileInfo>();
      for await (const [{ Contents = [], CommonPrefixes = [] }, prefix] of pages(path, { Delimiter: "/" })) {
        for (const { Prefix = "" } of CommonPrefixes) found.set(Prefix.slice(prefix.length, -1), FOLDER);
        for (const { Key = "", ...object } of Contents)
          found.set(Key.slice(prefix.length), fileInfo(object, object.Size));
      }
      // A console marks a folder with an object of the folder's own name.
      found.delete("");
      return found;
    },

    open: (path, info) => objectBytes(connection, path, info),

    async create(path, size, { exclusive = false }): Promise<PartSink> {
      if (size > MIN_PART_BYTES) {
        const { partSize, write, ticket } = await uploads.begin(path, size);
        const abort = (): Promise<void> => uploads.abort(path, ticket());
        const finish = (): Promise<void> =>
          uploads
            .complete(path, ticket(), { exclusive })
            .catch((error) => abort().finally(() => Promise.reject(error)));
        return { partSize, write, finish, abort };
      }
      const parts: Buffer[] = [];
      return {
        partSize: MIN_PART_BYTES,
        async write(index, bytes) {
          parts[index] = Buffer.from(bytes);
        },
        finish: () => uploads.put(path, Buffer.concat(parts), { exclusive }),
        abort: async () => {},
      };
    },

    /** A copy, which appears at `to` in one step. It serves small files; folders are committed through `uploads`. */
    async rename(from, to) {
      const { Bucket, Key } = addressOf(from);
      const CopySource = `${Bucket}/${Key}`.split("/").map(encodeURIComponent).join("/");
      await request(from, () => client.send(new sdk.CopyObjectCommand({ ...addressOf(to), CopySource })));
      await removeObject(from);
    },

    async remove(path) {
      const { Bucket, Key } = addressOf(path);
      const keys: string[] = [];
      for await (const [{ Contents = [] }] of pages(path, {}))
        keys.push(...Contents.map((object) => object.Key as string));
      await mapConcurrently(keys, (key) => removeObject(`s3://${Bucket}/${key}`));
      if (Key) await removeObject(path);
    },

    syncFolder: async () => {},
    canonical: async (path) => path,
  };
}

function objectBytes({ sdk, client }: Connection, path: string, { size, version }: FileInfo): ByteSource {
  const changed = (): RestitchError =>
    new RestitchError("damaged", "the object changed after it was opened", {
      file: path,
      hint: "Is a job still writing it?",
    });
  const latest = new LatestRequest();
  const fetch = async (start: number, end: number): Promise<Readable> => {
    const command = new sdk.GetObjectCommand({ ...addressOf(path), IfMatch: version });
    // The range is added after signing, so that the signature serves for other ranges too.
    command.middlewareStack.add(
      (next) => (args) => {
        (args.request as { headers: Record<string, string> }).headers.range = `bytes=${start}-${end - 1}`;
        return next(args);
      },
      { step: "deserialize" },
    );
    const { Body, ETag, ContentLength } = await client.send(command).catch((cause) => {
      throw [404, 412, 416].includes(statusOf(cause) ?? 0) ? changed() : explain(cause, path);
    });
    if (ContentLength === end - start && (ETag ?? version) === (version ?? ETag)) {
      latest.note(Body as IncomingMessage, size);
      return Body as Readable;
    }
    (Body as Readable).destroy();
    throw changed();
  };
  return {
    name: path,
    size,
    version,
    cheapGap: CHEAP_GAP,
    latestRequest: latest.get,
    // The SDK retries a request, but not a body that is cut off. That is taken up again where it stopped.
    async read(into, position) {
      for (let done = 0, stalls = 0; done < into.length; ) {
        const body = await fetch(position + done, position + into.length);
        try {
          for await (const chunk of body) {
            into.set(chunk, done);
            done += chunk.length;
            stalls = 0;
          }
          if (done < into.length) throw new Error("the reply ended early");
        } catch (cause) {
          if (++stalls > MAX_STALLED_READS) throw explain(cause, path);
          await setTimeout(backoff(stalls));
        }
      }
    },
  };
}
