// Writes objects. A multipart upload that is sent and not completed is durable and invisible, which staging relies on.
import { createHash, randomUUID } from "node:crypto";
import { RestitchError } from "../../errors.ts";
import { type HeldUpload, UploadLost, type Uploads } from "../storage.ts";
import { addressOf, type Connection, explain, headObject, request, statusOf } from "./client.ts";

export const MIN_PART_BYTES = 8 * 2 ** 20;
/** S3 allows 10,000. */
const MAX_PARTS = 9000;
const MARK_KEY = "restitch-upload";

interface Ticket {
  readonly id: string;
  /** Stored with the object, to tell our own from another writer's when the reply to a write is lost. */
  readonly mark: string;
  readonly tags: string[];
}

export interface S3Uploads extends Uploads {
  /** Writes a small object in one request. */
  put(path: string, bytes: Uint8Array, options: { exclusive: boolean }): Promise<void>;
}

export function s3Uploads(connection: Connection): S3Uploads {
  const { sdk, client } = connection;
  // What the store turns out to need, or to lack.
  let needsChecksums = false;
  let lacksConditions = false;

  /** A bucket with Object Lock takes no data without a checksum. Others are spared its cost. */
  async function sendBody<T>(Body: Uint8Array, send: (body: { Body: Uint8Array; ContentMD5?: string }) => Promise<T>) {
    if (!needsChecksums) {
      try {
        return await send({ Body });
      } catch (cause) {
        if (statusOf(cause) !== 400 || !/md5|checksum|object lock/i.test((cause as Error).message)) throw cause;
        needsChecksums = true;
      }
    }
    return send({ Body, ContentMD5: createHash("md5").update(Body).digest("base64") });
  }

  /** Makes the object with this mark appear. A store without conditional writes is asked first whether the key is free. */
  async function publish(
    path: string,
    mark: string,
    exclusive: boolean,
    send: (condition: { IfNoneMatch?: string }) => Promise<unknown>,
  ): Promise<void> {
    const isConditional = exclusive && !lacksConditions;
    let cause: unknown;
    if (isConditional || !exclusive || !(await headObject(connection, path))) {
      try {
        await send(isConditional ? { IfNoneMatch: "*" } : {});
        return;
      } catch (error) {
        cause = error;
      }
      if (isConditional && (statusOf(cause) === 501 || (cause as Error).name === "NotImplemented")) {
        lacksConditions = true;
        return publish(path, mark, exclusive, send);
      }
    }
    const found = await headObject(connection, path);
    if (found?.Metadata?.[MARK_KEY] === mark) return;
    if (!cause || statusOf(cause) === 412 || (exclusive && found))
      throw new RestitchError("exists", "another writer put an object there first", {
        file: path,
        cause,
        hint: "Write somewhere else",
      });
    throw explain(cause, path);
  }

  return {
    isComplete: async (path, ticket) =>
      (await headObject(connection, path))?.Metadata?.[MARK_KEY] === (JSON.parse(ticket) as Ticket).mark,

    async isPending(path, ticket) {
      const upload = { ...addressOf(path), UploadId: (JSON.parse(ticket) as Ticket).id };
      try {
        await client.send(new sdk.ListPartsCommand({ ...upload, MaxParts: 1 })).catch((cause) => {
          // Listing parts is a permission of its own. Sending a part that will never be used is not.
          if (![403, 501].includes(statusOf(cause) ?? 0)) throw cause;
          const spare = { ...upload, PartNumber: MAX_PARTS + 1 };
          return sendBody(Buffer.alloc(1), (body) => client.send(new sdk.UploadPartCommand({ ...spare, ...body })));
        });
        return true;
      } catch (cause) {
        if (statusOf(cause) !== 404) throw explain(cause, path);
        return false;
      }
    },

    put(path, bytes, { exclusive }) {
      const mark = randomUUID();
      const object = { ...addressOf(path), Metadata: { [MARK_KEY]: mark } };
      return publish(path, mark, exclusive, (condition) =>
        sendBody(bytes, (body) => client.send(new sdk.PutObjectCommand({ ...object, ...condition, ...body }))),
      );
    },

    async begin(path, size): Promise<HeldUpload> {
      const address = addressOf(path);
      const mark = randomUUID();
      const { UploadId } = await request(path, () =>
        client.send(new sdk.CreateMultipartUploadCommand({ ...address, Metadata: { [MARK_KEY]: mark } })),
      );
      const ticket: Ticket = { id: UploadId as string, mark, tags: [] };
      return {
        partSize: Math.max(MIN_PART_BYTES, Math.ceil(size / MAX_PARTS)),
        ticket: () => JSON.stringify(ticket),
        async write(index, bytes) {
          const part = { ...address, UploadId, PartNumber: index + 1, ContentLength: bytes.length };
          const { ETag } = await request(path, () =>
            sendBody(bytes, (body) => client.send(new sdk.UploadPartCommand({ ...part, ...body }))),
          );
          ticket.tags[index] = ETag as string;
        },
      };
    },

    complete(path, ticket, { exclusive }) {
      const { id, mark, tags }: Ticket = JSON.parse(ticket);
      const Parts = tags.map((ETag, index) => ({ ETag, PartNumber: index + 1 }));
      const upload = { ...addressOf(path), UploadId: id, MultipartUpload: { Parts } };
      return publish(path, mark, exclusive, (condition) =>
        client.send(new sdk.CompleteMultipartUploadCommand({ ...upload, ...condition })).catch((cause) => {
          // After a conflict, Amazon needs all the parts again.
          if ([404, 409].includes(statusOf(cause) ?? 0)) throw new UploadLost(path, cause);
          throw cause;
        }),
      );
    },

    async abort(path, ticket) {
      const { id }: Ticket = JSON.parse(ticket);
      await client.send(new sdk.AbortMultipartUploadCommand({ ...addressOf(path), UploadId: id })).catch((cause) => {
        if (statusOf(cause) !== 404) throw explain(cause, path);
      });
    },
  };
}
