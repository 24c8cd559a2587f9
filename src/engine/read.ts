// Jobs whose output is memory or a consumer, rather than files.
import { RestitchError } from "../errors.ts";
import type { MemoryRange } from "../storage/bytes.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { type ExecuteOptions, execute } from "./execute.ts";
import { planFiles, type Slot } from "./plan.ts";

export interface ReadOptions extends ExecuteOptions {
  /** The checkpoint that errors should name. */
  origin?: string;
}

const nothing = async (): Promise<void> => {};

function planSlots(slots: readonly Slot[], origin: string | undefined): ReturnType<typeof planFiles> {
  return planFiles(
    slots.map((slot) => ({ name: slot.name, segments: [slot] })),
    origin,
  );
}

/** Fills each target with its tensor's row-major bytes. Other threads help only where a target is shared memory. */
export async function readInto(
  reads: readonly (Slot & { into: MemoryRange })[],
  options: ReadOptions = {},
): Promise<void> {
  for (const { name, tensor, into } of reads) {
    if (into.byteLength === tensor.byteLength) continue;
    const reason = `it has ${tensor.byteLength} bytes, and the buffer given for it ${into.byteLength}`;
    throw new RestitchError("invalid", reason, { tensor: name });
  }
  const plan = planSlots(reads, options.origin);
  const targets = new Map(plan.map((file, index) => [file, reads[index].into]));
  const shared = reads.some(({ into }) => into.buffer instanceof SharedArrayBuffer);
  await execute(
    plan,
    async (file) => {
      const { buffer, byteOffset } = targets.get(file) as MemoryRange;
      return { address: { buffer, byteOffset }, finish: nothing, abort: nothing };
    },
    shared ? options : { ...options, threads: 1, background: false },
  );
}

/** A tensor's row-major bytes, in a buffer of their own. */
export async function readBuffer(name: string, tensor: Tensor, options: ReadOptions = {}): Promise<ArrayBuffer> {
  const { byteLength } = tensor;
  const buffer = new ArrayBuffer(byteLength);
  await readInto([{ name, tensor, into: { buffer, byteOffset: 0, byteLength } }], options);
  return buffer;
}

export interface Consumer {
  /** Takes the next whole elements. The bytes are reused afterwards. */
  update(bytes: Uint8Array): void;
  end?(): void;
}

/** Passes each tensor's bytes, in order and in fixed memory, to a consumer of its own. */
export async function stream(
  slots: readonly Slot[],
  consumerFor: (index: number) => Consumer,
  options: ReadOptions = {},
): Promise<void> {
  const plan = planSlots(slots, options.origin);
  const indexes = new Map(plan.map((file, index) => [file, index]));
  await execute(
    plan,
    async (file) => {
      const consumer = consumerFor(indexes.get(file) as number);
      const write = async (_: number, bytes: Uint8Array): Promise<void> => void consumer.update(bytes);
      return { partSize: 1, write, finish: async () => consumer.end?.(), abort: nothing };
    },
    { ...options, threads: 1 },
  );
}

/** The SHA-256 of each tensor's row-major bytes, in hex. */
export async function hashTensors(slots: readonly Slot[], options: ReadOptions = {}): Promise<string[]> {
  // Loading it takes a twentieth of a small `inspect`.
  const { createHash } = process.getBuiltinModule("node:crypto");
  const digests = new Array<string>(slots.length);
  const hasher = (index: number): Consumer => {
    const hash = createHash("sha256");
    return {
      update: (bytes) => hash.update(bytes),
      end() {
        digests[index] = hash.digest("hex");
      },
    };
  };
  await stream(slots, hasher, options);
  return digests;
}
