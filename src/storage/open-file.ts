// A local file that stays open across reads. Nothing is held once they are over.
import { limiter } from "../concurrency.ts";
import { errorsAbout } from "../errors.ts";
import type { ByteSource, FileAddress } from "../tensor/source.ts";
import { cutShort } from "./bytes.ts";
import * as calls from "./file-calls.ts";
import { assertUnchanged } from "./file-stamp.ts";

/** Node's lengths are 32-bit, and a longer read can return 0 with no error. */
export const MAX_CALL_BYTES = 2 ** 30;

export class OpenFile {
  readonly address: FileAddress;
  readonly descriptor: number;

  constructor(address: FileAddress, descriptor: number) {
    this.address = address;
    this.descriptor = descriptor;
  }

  static async open(address: FileAddress): Promise<OpenFile> {
    return new OpenFile(address, await errorsAbout({ file: address.path }, () => calls.open(address.path)));
  }

  /** Fills `into`, or throws. The bytes count only once `assertUnchanged` has passed. */
  read(into: Uint8Array, position: number): Promise<void> {
    return errorsAbout({ file: this.address.path }, async () => {
      for (let done = 0; done < into.length; ) {
        const count = await calls.read(this.descriptor, into.subarray(done, done + MAX_CALL_BYTES), position + done);
        if (count === 0) {
          await this.assertUnchanged();
          throw cutShort(this.address.path, position + into.length, (await calls.fstat(this.descriptor)).size);
        }
        done += count;
      }
    });
  }

  async assertUnchanged(): Promise<void> {
    const { path, stamp } = this.address;
    if (stamp)
      await errorsAbout({ file: path }, async () => assertUnchanged(stamp, await calls.fstat(this.descriptor)));
  }

  close(): Promise<void> {
    return errorsAbout({ file: this.address.path }, () => calls.close(this.descriptor));
  }
}

/** However many readers work at once, they hold this few descriptors. */
const inTurn = limiter(16);
const inUse = new Map<FileAddress, { file: Promise<OpenFile>; users: number }>();

/** Lends `work` the open file, which it shares with any other reader. It throws if the file has changed meanwhile. */
function useFile<T>(address: FileAddress, work: (file: OpenFile) => Promise<T>): Promise<T> {
  const use = async (): Promise<T> => {
    const shared = inUse.get(address) ?? { file: OpenFile.open(address), users: 0 };
    inUse.set(address, shared);
    shared.users++;
    let file: OpenFile | undefined;
    try {
      file = await shared.file;
      return await work(file).finally(() => file?.assertUnchanged());
    } finally {
      if (--shared.users === 0) {
        inUse.delete(address);
        await file?.close();
      }
    }
  };
  return inUse.has(address) ? use() : inTurn(use);
}

export function readFileAt(address: FileAddress, into: Uint8Array, position: number): Promise<void> {
  return useFile(address, (file) => file.read(into, position));
}

/**
 * Gives `work` the same bytes for a series of reads: a local file is opened once, and checked for changes once at the
 * end. They are good only until `work` ends, and it must not wait for another file.
 */
export function whileOpen<T>(bytes: ByteSource, work: (held: ByteSource) => Promise<T>): Promise<T> {
  const { name, size, address } = bytes;
  if (!address || "buffer" in address) return work(bytes);
  return useFile(address, (file) => work({ name, size, read: (into, position) => file.read(into, position) }));
}
