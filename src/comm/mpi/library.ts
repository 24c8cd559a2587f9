import type { LibraryHandle } from "koffi";
import { RestitchError } from "../../errors.ts";
import type { Launcher } from "../launcher.ts";

type Koffi = typeof import("koffi");

const OPEN_MPI_FILES = ["libmpi.so.40"];
const MPICH_FILES = ["libmpich.so.12", "libmpi.so.12", "libmpi_cray.so.12"];
const RTLD_NOW_GLOBAL_NODELETE = 0x1102;

export const LIBRARY_HINT = "Set RESTITCH_MPI_LIBRARY to the MPI library that belongs to the launcher";

/** A loaded MPI library. */
export interface Library {
  file: string;
  family: "Open MPI" | "MPICH";
  handle: LibraryHandle;
  libc: LibraryHandle;
  /** The address of an exported variable. */
  addressOf(symbol: string): bigint;
}

export async function loadLibrary(launcher: Launcher): Promise<Library> {
  const koffi = await importKoffi();
  const files = candidates(launcher);
  const problems: string[] = [];
  for (const file of files) {
    try {
      return open(koffi, file);
    } catch (error) {
      problems.push((error as Error).message);
    }
  }
  const reason = `could not load an MPI library for ${launcher.name} (${problems.join("; ")})`;
  throw new RestitchError("unsupported", reason, { file: files[0], hint: LIBRARY_HINT });
}

async function importKoffi(): Promise<Koffi> {
  try {
    return await import("koffi");
  } catch (cause) {
    const hint = "Install it with: npm install koffi";
    throw new RestitchError("unsupported", "MPI needs the optional package koffi, which did not load", { hint, cause });
  }
}

function candidates({ name }: Launcher): string[] {
  const chosen = process.env.RESTITCH_MPI_LIBRARY;
  if (chosen) return [chosen];
  if (name === "Open MPI") return OPEN_MPI_FILES;
  return name === "MPICH" || name === "PALS" ? MPICH_FILES : [...OPEN_MPI_FILES, ...MPICH_FILES];
}

function open(koffi: Koffi, file: string): Library {
  const libc = koffi.load(null);
  if (process.platform === "linux") {
    // UCX would take over SIGSEGV, which WebAssembly needs. In a worker, process.env does not reach C.
    libc.func("int setenv(const char *, const char *, int)")("UCX_ERROR_SIGNALS", "", 0);
    // Open MPI 5 crashes at exit if it is ever unloaded.
    libc.func("void *dlopen(const char *, int)")(file, RTLD_NOW_GLOBAL_NODELETE);
  }
  const handle = koffi.load(file);
  const version = Buffer.alloc(8192);
  handle.func("int MPI_Get_library_version(void *, void *)")(version, new Int32Array(1));
  // Other implementations (Intel, Cray, MVAPICH) follow MPICH's binary interface.
  const family = version.includes("Open MPI") ? "Open MPI" : "MPICH";
  return { file, family, handle, libc, addressOf: (symbol) => koffi.address(handle.symbol(symbol)) };
}
