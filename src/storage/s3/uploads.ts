// Multipart uploads. One that is sent and not completed is durable and invisible, which is all that staging needs.
import { randomUUID } from "node:crypto";
import { RestitchError } from "../../errors.ts";
import type { HeldUpload, Uploads } from "../storage.ts";
import { addressOf, type Connection, explain, request, statusOf } from "./client.ts";

export const MIN_PART_BYTES = 8 * 2 ** 20;
/** S3 allows 10,000. */
const MAX_PARTS = 9000;
const MARK_KEY = "restitch-upload";

interface Ticket {
  readonly id: string;
  /** Stored with the object, to tell our own from another writer's when the reply to a completion is lost. */
  readonly mark: string;
  readonly tags: string[];
}

export function s3Uploads({ sdk, client }: Connection): Uploads {
  const isComplete = async (path: string, text: string): Promise<boolean> => {
    const head = await client.send(new sdk.HeadObjectCommand(addressOf(path))).catch((cause) => {
      if (statusOf(cause) !== 404) throw explain(cause, path);
    });
    return head?.Metadata?.[MARK_KEY] === (JSON.parse(text) as Ticket).mark;
  };
  return {
    isComplete,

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
          const part = new sdk.UploadPartCommand({
            ...address,
            UploadId,
            PartNumber: index + 1,
            Body: bytes,
            ContentLength: bytes.length,
          });
          ticket.tags[index] = (await request(path, () => client.send(part))).ETag as string;
        },
      };
    },

    async complete(path, text, { exclusive }) {
      const ticket: Ticket = JSON.parse(text);
      const command = new sdk.CompleteMultipartUploadCommand({
        ...addressOf(path),
        UploadId: ticket.id,
        MultipartUpload: { Parts: ticket.tags.map((ETag, index) => ({ ETag, PartNumber: index + 1 })) },
        IfNoneMatch: exclusive ? "*" : undefined,
      });
      try {
        await client.send(command);
      } catch (cause) {
        if (await isComplete(path, text)) return;
        if (statusOf(cause) !== 404) throw explain(cause, path);
        throw new RestitchError("not-found", "its upload was aborted or has expired", { file: path, cause });
      }
    },

    async abort(path, text) {
      const { id }: Ticket = JSON.parse(text);
      await client.send(new sdk.AbortMultipartUploadCommand({ ...addressOf(path), UploadId: id })).catch((cause) => {
        if (statusOf(cause) !== 404) throw explain(cause, path);
      });
    },
  };
}
