// Watches every change that restitch makes under one folder, by standing in for Node's file system calls. It can fail
// any of them, and it keeps a model of the disk from which it tells what a power cut could leave.
import fs from "node:fs";
import path from "node:path";
import { localStorage } from "../../src/storage/local.ts";

interface File {
  data: Buffer;
  /** A whole second, since a finer time could not be set again exactly. */
  time: number;
}
/** Each path's file, or `null` for a folder. Parents come first. */
export type Image = Map<string, File | null>;

type Node = { current?: File; synced?: File; entries?: Map<string, Node> };
/** Entries that change in one step. Syncing the folder of the first makes it durable. */
type Change = { slots: [folder: Node, name: string, node: Node | undefined][]; synced?: boolean };

export type Operation = "create" | "mkdir" | "write" | "sync" | "rename" | "remove";

export interface DiskOptions {
  /** Called before each change. It may throw, and for a write it may say how many bytes get through. */
  before?: (operation: Operation, file: string, length?: number) => number | undefined;
  /** Whether two names can be swapped in one step. On NFS they cannot. */
  swaps?: boolean;
}

let clock = Math.floor(Date.now() / 1000);

export const systemError = (code: string) => Object.assign(new Error(code), { code, syscall: "injected" });

export function readImage(root: string): Image {
  const names = fs.readdirSync(root, { recursive: true, encoding: "utf8" }).sort();
  const read = (file: string) => (fs.statSync(file).isFile() ? { data: fs.readFileSync(file), time: clock++ } : null);
  return new Map(names.map((name) => [name, read(path.join(root, name))]));
}

export function writeImage(root: string, image: Image): void {
  fs.rmSync(root, { recursive: true, force: true });
  fs.mkdirSync(root);
  for (const [name, file] of image) {
    if (!file) {
      fs.mkdirSync(path.join(root, name));
      continue;
    }
    fs.writeFileSync(path.join(root, name), file.data);
    fs.utimesSync(path.join(root, name), file.time, file.time);
  }
}

export class FaultyDisk {
  readonly #root: string;
  readonly #top: Node = { entries: new Map() };
  readonly #changes: Change[] = [];
  readonly #restore: (() => void)[] = [];

  /** Fills `root` with `image`, all of it durable, and watches it until disposed of. */
  constructor(root: string, image: Image, options: DiskOptions = {}) {
    this.#root = root;
    writeImage(root, image);
    for (const [name, file] of image) {
      this.#change([
        path.join(root, name),
        file ? { current: file, synced: file } : { entries: new Map() },
      ]).synced = true;
    }
    this.#intercept(options);
  }

  [Symbol.dispose](): void {
    for (const restore of this.#restore) restore();
  }

  /**
   * What is there after a crash. Synced changes last. The two functions choose among the others: whether a change of
   * names reached the disk, and what a file holds.
   */
  afterCrash(lasts: (latest: boolean) => boolean, content: (synced: Buffer, current: Buffer) => Buffer): Image {
    // A change brings with it the earlier ones to the same names.
    const needed = new Map<Node, Set<string>>();
    const kept = this.#changes.toReversed().filter(({ slots, synced }, age) => {
      if (!synced && !lasts(age === 0) && !slots.some(([folder, name]) => needed.get(folder)?.has(name))) return false;
      for (const [folder, name] of slots) needed.set(folder, (needed.get(folder) ?? new Set<string>()).add(name));
      return true;
    });
    const folders = new Map<Node, Map<string, Node | undefined>>();
    for (const [folder, name, node] of kept.reverse().flatMap(({ slots }) => slots)) {
      folders.set(folder, (folders.get(folder) ?? new Map()).set(name, node));
    }
    const image: Image = new Map();
    const walk = (folder: Node, prefix: string): void => {
      for (const [name, node] of [...(folders.get(folder) ?? [])].sort(([a], [b]) => (a < b ? -1 : 1))) {
        if (!node) continue;
        const { current, synced } = node;
        const data =
          current && (current === synced ? current.data : content(synced?.data ?? Buffer.of(), current.data));
        image.set(prefix + name, current ? { data: data as Buffer, time: current.time } : null);
        walk(node, `${prefix}${name}/`);
      }
    };
    walk(this.#top, "");
    return image;
  }

  #nodeAt(file: string): Node | undefined {
    const names = path.relative(this.#root, file).split("/").filter(Boolean);
    return names.reduce<Node | undefined>((node, name) => node?.entries?.get(name), this.#top);
  }

  #change(...entries: [file: string, node: Node | undefined][]): Change {
    const change: Change = {
      slots: entries.map(([file, node]) => [this.#nodeAt(path.dirname(file)) as Node, path.basename(file), node]),
    };
    for (const [folder, name, node] of change.slots) {
      if (node) folder.entries?.set(name, node);
      else folder.entries?.delete(name);
    }
    this.#changes.push(change);
    return change;
  }

  #intercept({ before = () => undefined, swaps = true }: DiskOptions): void {
    const real = { ...fs };
    const isWatched = (file) => typeof file === "string" && `${file}/`.startsWith(`${this.#root}/`);
    const patch = (owner, name: string, applies, replacement) => {
      const original = owner[name];
      owner[name] = (...args) => (applies(...args) ? replacement(...args) : original(...args));
      this.#restore.push(() => Object.assign(owner, { [name]: original }));
    };
    /** Takes what the file really holds, so that writes by other threads count too. */
    const noteContent = (file: string): Node => {
      const node = this.#nodeAt(file) as Node;
      node.current = { data: real.readFileSync(file), time: clock++ };
      real.utimesSync(file, node.current.time, node.current.time);
      return node;
    };

    const writable = new Map<number, string>();
    patch(
      fs,
      "openSync",
      (file, flags) => isWatched(file) && /^(w|r\+)/.test(flags),
      (file, flags) => {
        if (flags !== "r+") before("create", file);
        const descriptor = real.openSync(file, flags);
        writable.set(descriptor, file);
        if (!this.#nodeAt(file)) this.#change([file, {}]);
        if (flags !== "r+") noteContent(file);
        return descriptor;
      },
    );
    patch(fs, "closeSync", (descriptor) => writable.delete(descriptor), real.closeSync);
    patch(
      fs,
      "writeSync",
      (descriptor) => writable.has(descriptor),
      (descriptor, bytes, at, length, position) => {
        const file = writable.get(descriptor) as string;
        const written = real.writeSync(descriptor, bytes, at, before("write", file, length) ?? length, position);
        noteContent(file);
        return written;
      },
    );

    const makeFolder = (folder: string): void => {
      if (this.#nodeAt(folder)) return;
      makeFolder(path.dirname(folder));
      before("mkdir", folder);
      real.mkdirSync(folder);
      this.#change([folder, { entries: new Map() }]);
    };
    patch(fs, "mkdirSync", isWatched, makeFolder);

    patch(fs, "renameSync", isWatched, (from, to) => {
      before("rename", to);
      real.renameSync(from, to);
      this.#change([to, this.#nodeAt(from)], [from, undefined]);
    });
    const { exchange } = localStorage;
    patch(localStorage, "exchange", isWatched, async (from, to) => {
      try {
        if (!swaps) return false;
        before("rename", to);
      } catch {
        return false;
      }
      if (!(await exchange(from, to))) throw new Error("the temporary folder's file system cannot swap names");
      return Boolean(this.#change([to, this.#nodeAt(from)], [from, this.#nodeAt(to)]));
    });

    const remove = (file: string): void => {
      const node = this.#nodeAt(file);
      if (!node) return;
      for (const name of [...(node.entries?.keys() ?? [])]) remove(`${file}/${name}`);
      before("remove", file);
      (node.entries ? real.rmdirSync : real.unlinkSync)(file);
      this.#change([file, undefined]);
    };
    patch(fs.promises, "rm", isWatched, async (file) => remove(file));
    patch(fs, "rmSync", isWatched, remove);
    patch(fs, "rmdirSync", isWatched, (folder) =>
      (this.#nodeAt(folder)?.entries?.size === 0 ? remove : real.rmdirSync)(folder),
    );

    // Handles are opened only to sync.
    const sync = (file: string): void => {
      before("sync", file);
      const node = this.#nodeAt(file) as Node;
      if (!node.entries) node.synced = noteContent(file).current;
      for (const change of this.#changes) if (change.slots[0][0] === node) change.synced = true;
    };
    patch(fs.promises, "open", isWatched, async (file) => {
      real.statSync(file);
      return { sync: async () => sync(file), datasync: async () => {}, close: async () => {} };
    });
  }
}
