// Reserving a file's blocks makes the writes cheaper, and finds a full disk before them. Node has no call for that, so it
// is reached through the optional koffi.
import fs from "node:fs";
import { constants } from "node:os";

/** Below this, loading koffi costs more than it saves. */
const MIN_BYTES = 2 ** 26;
/** The file keeps its size, so that one whose job died still looks unfinished. */
const FALLOC_FL_KEEP_SIZE = 1;
/** ext4 and XFS. On tmpfs it slows the writes, and on Btrfs it turns compression off. */
const GAINING_TYPES = [0xef53, 0x58465342];

/** Gives `errno`, or 0. */
type Allocate = (descriptor: number, size: number) => number;

let loading: Promise<Allocate | undefined> | undefined;

async function load(): Promise<Allocate> {
  const koffi = await import("koffi");
  const fallocate = koffi.load(null).func("int fallocate64(int, int, int64_t, int64_t)");
  return (descriptor, size) => (fallocate(descriptor, FALLOC_FL_KEEP_SIZE, 0, size) === 0 ? 0 : koffi.errno());
}

/** Throws if there is no room for `size` bytes. Wherever blocks cannot be reserved, it does nothing. */
export async function preallocate(path: string, descriptor: number, size: number): Promise<void> {
  if (size < MIN_BYTES || process.platform !== "linux" || !GAINING_TYPES.includes(fs.statfsSync(path).type)) return;
  loading ??= load().catch(() => undefined);
  const errno = (await loading)?.(descriptor, size);
  const code = (["ENOSPC", "EDQUOT"] as const).find((name) => constants.errno[name] === errno);
  if (!code) return;
  // Whatever room there was has been taken, and cleaning up may need some.
  fs.ftruncateSync(descriptor);
  throw Object.assign(new Error(code), { code, syscall: "fallocate" });
}
