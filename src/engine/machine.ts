import { limiter } from "../concurrency.ts";
import { type ByteAddress, Descriptors } from "../storage/descriptors.ts";
import { Connections } from "../storage/http/connections.ts";
import type { RangeRequest } from "../tensor/source.ts";
import type { ArenaLayout } from "./budget.ts";
import { createKernels } from "./kernels/index.ts";
import type { Kernels } from "./kernels/interface.ts";
import { type Outcome, type Program, runProgram } from "./program.ts";
import { type Awaited, ReadAhead } from "./read-ahead.ts";

/** Making an arena costs more than a small read does, so a few are kept between jobs. */
const spareArenas: Kernels[] = [];
const MAX_SPARE_ARENAS = 2;
const MAX_CONNECTIONS = 32;

/** A program, as it is handed to a thread. */
export interface Task {
  readonly program: Program;
  /** Which of the thread's arenas it works in. */
  readonly arena: number;
  /** For each endpoint that has no address. */
  readonly remotes?: readonly ({ readonly request: RangeRequest; readonly cheapGap?: number } | undefined)[];
}

/** What one thread needs to run a job's programs: open files, and an arena for each program that it has under way. */
export class Machine {
  readonly #layout: ArenaLayout;
  readonly #files: Descriptors;
  readonly #connections: Connections;
  readonly #arenas = new Map<number, Arena>();

  constructor(layout: ArenaLayout) {
    this.#layout = layout;
    this.#files = new Descriptors(layout.openFiles);
    this.#connections = new Connections(Math.min(layout.openFiles, MAX_CONNECTIONS));
  }

  /**
   * Tasks for one arena run in turn, and others overlap. Without `remotes`, `awaited` serves the endpoints that have no
   * address. A read that fails while it is fetched ahead is thrown, as a `FailedRead`.
   */
  run({ program, arena: index, remotes }: Task, awaited: readonly (Awaited | undefined)[] = []): Promise<Outcome> {
    const arena = this.#arenas.get(index) ?? new Arena(this.#layout, this.#files);
    this.#arenas.set(index, arena);
    const readers = remotes?.map(
      (remote): Awaited | undefined =>
        remote && {
          cheapGap: remote.cheapGap,
          read: (into, position) => this.#connections.read(remote.request, into, position),
        },
    );
    return arena.inTurn(() => arena.run(program, readers ?? awaited));
  }

  close(): Promise<void> {
    for (const { kernels } of this.#arenas.values()) {
      if (spareArenas.push(kernels) > MAX_SPARE_ARENAS) spareArenas.shift();
    }
    this.#arenas.clear();
    this.#connections.close();
    return this.#files.close();
  }
}

class Arena {
  readonly inTurn = limiter(1);
  readonly kernels: Kernels;
  readonly #files: Descriptors;
  readonly #ahead: ReadAhead;

  constructor(layout: ArenaLayout, files: Descriptors) {
    const spare = spareArenas.findIndex(({ arena }) => arena.length === layout.arenaBytes);
    this.kernels = spare < 0 ? createKernels(layout.arenaBytes) : spareArenas.splice(spare, 1)[0];
    this.#files = files;
    this.#ahead = new ReadAhead(layout, files);
  }

  /** Runs in stages: fetch ahead, then run the instructions that need no more than that. */
  async run(program: Program, awaited: readonly (Awaited | undefined)[]): Promise<Outcome> {
    const crcs: number[] = [];
    let overflow: Outcome["overflow"];
    for (let from = 0, to = 0; from < program.code.length; from = to) {
      const stage = await this.#ahead.fetch(program, awaited, from, (end, fetched) => {
        to = end;
        const endpoints = [...program.endpoints, fetched] as ByteAddress[];
        return runProgram(program.code.subarray(from, to), endpoints, this.kernels, this.#files);
      });
      if (stage.failure) return { crcs, failure: { ...stage.failure, at: from + stage.failure.at } };
      if (stage.overflow) overflow ??= { ...stage.overflow, at: from + stage.overflow.at };
      for (const crc of stage.crcs) crcs.push(crc);
    }
    return { crcs, overflow };
  }
}
