// Linux can swap two names in one step. Node has no call for that, so it is reached through the optional koffi.
const AT_FDCWD = -100;
const RENAME_EXCHANGE = 2;

type RenameAt2 = (fromFolder: number, from: string, toFolder: number, to: string, flags: number) => number;

let loading: Promise<RenameAt2 | undefined> | undefined;

async function load(): Promise<RenameAt2> {
  return (await import("koffi")).load(null).func("int renameat2(int, const char *, int, const char *, unsigned int)");
}

/** Swaps two paths. It gives false, having changed nothing, wherever it cannot, as on NFS. */
export async function exchange(a: string, b: string): Promise<boolean> {
  if (process.platform !== "linux") return false;
  loading ??= load().catch(() => undefined);
  return (await loading)?.(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE) === 0;
}
