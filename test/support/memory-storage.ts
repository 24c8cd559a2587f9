import { RestitchError } from "../../src/errors.ts";
import type { FileInfo, Storage } from "../../src/storage/storage.ts";

/** Options of {@link memoryStorage}. */
export interface MemoryStorageOptions {
  /** Awaited before every operation, to add delay or faults. */
  before?: (operation: string, path: string, bytes: number) => void | Promise<void>;
  /** The least size of a written part. */
  partSize?: number;
}

/** Files in memory, read asynchronously and written in parts, as an object store's are. */
export function memoryStorage({ before, partSize = 2 ** 20 }: MemoryStorageOptions = {}): Storage {
  const files = new Map<string, { content: Buffer; version: string; modified: number }>();
  let writes = 0;
  const under = (path: string): string[] =>
    [...files.keys()].filter((name) => name === path || name.startsWith(`${path}/`));
  const describe = (path: string): FileInfo | undefined => {
    const file = files.get(path);
    if (file) return { kind: "file", size: file.content.length, version: file.version, modified: file.modified };
    return under(path).length > 0 ? { kind: "folder", size: 0 } : undefined;
  };
  const namesIn = (path: string): string[] =>
    path === "." ? [...files.keys()] : under(path).flatMap((name) => name.slice(path.length + 1) || []);

  return {
    async stat(path) {
      await before?.("stat", path, 0);
      return describe(path);
    },
    async list(path) {
      await before?.("list", path, 0);
      const names = new Set(namesIn(path).map((name) => name.split("/")[0]));
      return new Map([...names].map((name) => [name, describe(path === "." ? name : `${path}/${name}`) as FileInfo]));
    },
    open: (path, { size, version }) => ({
      name: path,
      size,
      version,
      async read(into, position) {
        await before?.("read", path, into.length);
        const file = files.get(path);
        if (!file || file.version !== version || position + into.length > file.content.length) {
          throw new RestitchError("damaged", "the file changed after it was opened", { file: path });
        }
        into.set(file.content.subarray(position, position + into.length));
      },
    }),
    async create(path) {
      await before?.("create", path, 0);
      const parts: Buffer[] = [];
      return {
        partSize,
        async write(index, bytes) {
          await before?.("write", path, bytes.length);
          parts[index] = Buffer.from(bytes);
        },
        async finish() {
          await before?.("finish", path, 0);
          files.set(path, { content: Buffer.concat(parts), version: String(++writes), modified: Date.now() });
        },
        abort: async () => {},
      };
    },
    async rename(from, to) {
      await before?.("rename", to, 0);
      for (const [name, file] of [...files]) {
        if (name !== from && !name.startsWith(`${from}/`)) continue;
        files.delete(name);
        files.set(to + name.slice(from.length), file);
      }
    },
    async remove(path) {
      await before?.("remove", path, 0);
      for (const name of under(path)) files.delete(name);
    },
    syncFolder: async (path) => before?.("syncFolder", path, 0),
    canonical: async (path) => path,
  };
}
