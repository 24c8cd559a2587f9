import { RestitchError } from "../../errors.ts";
import type { Library } from "./library.ts";

const THREAD_SERIALIZED = 2;

/** MPI's handles for a batch of sends or receives. */
export type Requests = BigUint64Array | Int32Array;

/** The few MPI calls that the transport needs, the same for both families. Only `init` and `finalize` block. */
export interface Mpi {
  readonly anySource: number;
  init(): { rank: number; size: number };
  send(to: number, tag: number, buffers: readonly Uint8Array[]): Requests;
  receive(from: number, tag: number, buffers: readonly Uint8Array[]): Requests;
  /** Makes progress, and says whether the whole batch is done. */
  test(requests: Requests): boolean;
  /** Withdraws what it can of a batch of receives. `test` must still see it finish. */
  cancel(requests: Requests): void;
  /** Kills the process if it takes longer than `limit` milliseconds: no timer can run meanwhile. */
  finalize(limit: number): void;
}

/** What differs between the families: Open MPI's handles are pointers, and MPICH's are integers. */
interface Abi {
  handle: string;
  Cells: new (length: number) => Requests;
  world: bigint | number;
  byte: bigint | number;
  errorsReturn: bigint | number;
  statusesIgnore: number;
  anySource: number;
}

function abiOf({ family, addressOf }: Library): Abi {
  if (family === "MPICH") {
    const handles = { world: 0x44000000, byte: 0x4c00010d, errorsReturn: 0x54000001 };
    return { handle: "int", Cells: Int32Array, ...handles, statusesIgnore: 1, anySource: -2 };
  }
  const handles = {
    world: addressOf("ompi_mpi_comm_world"),
    byte: addressOf("ompi_mpi_byte"),
    errorsReturn: addressOf("ompi_mpi_errors_return"),
  };
  return { handle: "uintptr_t", Cells: BigUint64Array, ...handles, statusesIgnore: 0, anySource: -1 };
}

export function bind(library: Library): Mpi {
  const { handle, Cells, world, byte, errorsReturn, statusesIgnore, anySource } = abiOf(library);
  const errorString = library.handle.func("int MPI_Error_string(int, void *, void *)");

  function declare(name: string, ...parameters: string[]): (...values: unknown[]) => void {
    const call = library.handle.func(name, "int", parameters);
    return (...values) => {
      const code = call(...values);
      if (code === 0) return;
      const [text, length] = [Buffer.alloc(8192), new Int32Array(1)];
      errorString(code, text, length);
      throw new RestitchError("io", `${name} failed: ${text.toString("utf8", 0, length[0])}`);
    };
  }

  function starter(name: string): Mpi["send"] {
    const start = declare(name, "void *", "int", handle, "int", "int", handle, "void *");
    return (peer, tag, buffers) => {
      const requests = new Cells(buffers.length);
      for (const [index, bytes] of buffers.entries()) {
        start(bytes, bytes.length, byte, peer, tag, world, requests.subarray(index));
      }
      return requests;
    };
  }

  const cell = new Int32Array(new ArrayBuffer(4));
  const testAll = declare("MPI_Testall", "int", "void *", "void *", "uintptr_t");
  const cancel = declare("MPI_Cancel", "void *");

  function ask(name: string): number {
    declare(name, handle, "void *")(world, cell);
    return cell[0];
  }

  return {
    anySource,
    init() {
      declare("MPI_Init_thread", "void *", "void *", "int", "void *")(null, null, THREAD_SERIALIZED, cell);
      declare("MPI_Comm_set_errhandler", handle, handle)(world, errorsReturn);
      return { rank: ask("MPI_Comm_rank"), size: ask("MPI_Comm_size") };
    },
    send: starter("MPI_Isend"),
    receive: starter("MPI_Irecv"),
    test(requests) {
      testAll(requests.length, requests, cell, statusesIgnore);
      return cell[0] !== 0;
    },
    cancel(requests) {
      for (let index = 0; index < requests.length; index++) cancel(requests.subarray(index));
    },
    finalize(limit) {
      const alarm = library.libc.func("unsigned int alarm(unsigned int)");
      alarm(Math.min(Math.ceil(limit / 1000), 2 ** 31 - 1));
      try {
        declare("MPI_Finalize")();
      } finally {
        alarm(0);
      }
    },
  };
}
