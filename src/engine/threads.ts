import type { Worker } from "node:worker_threads";
import { fromErrorRecord, RestitchError } from "../errors.ts";
import { spareAddressSpace } from "./address-space.ts";
import type { ArenaLayout } from "./budget.ts";
import type { Task } from "./machine.ts";
import type { Outcome } from "./program.ts";
import type { Reply, Request } from "./worker.ts";

/** Named through dist/, so that it is found when this module runs from source too. */
const WORKER_FILE = new URL("../../dist/bin/worker.cjs", import.meta.url);

/** The addresses that a worker reserves: for compiled code, a heap, a stack and the C library's arena. */
const THREAD_ADDRESS_BYTES = 2 ** 28;
const RESOURCE_LIMITS = { maxYoungGenerationSizeMb: 4, codeRangeSizeMb: 32 };

/** Threads between jobs. They do not keep the process alive. */
const idle: Thread[] = [];

/** A worker thread, which serves one job at a time. */
export class Thread {
  /** Settles once the thread can take work, to false if it never will. */
  readonly ready: Promise<boolean>;
  readonly #worker: Worker;
  readonly #waiting = new Map<number, { resolve(outcome: Outcome): void; reject(error: unknown): void }>();
  #requests = 0;
  #failure: RestitchError | undefined;
  #used: ArenaLayout | undefined;

  /** Gives fewer than `wanted` where the system allows no more threads; a job can do without. */
  static borrow(wanted: number): Thread[] {
    const threads = idle.splice(Math.max(0, idle.length - wanted));
    const count = Math.min(wanted, threads.length + Math.floor(spareAddressSpace() / THREAD_ADDRESS_BYTES));
    try {
      while (threads.length < count) threads.push(new Thread());
    } catch {
      // The limit on processes is reached.
    }
    for (const thread of threads) thread.#worker.ref();
    return threads;
  }

  private constructor() {
    // Loaded here, since a small job starts no thread.
    const { Worker } = process.getBuiltinModule("node:worker_threads");
    this.#worker = new Worker(WORKER_FILE, { execArgv: [], resourceLimits: RESOURCE_LIMITS });
    this.ready = new Promise((resolve) => {
      const fail = (cause: unknown): void => {
        this.#failure ??= new RestitchError("io", `a worker thread stopped (${cause})`, { cause });
        for (const { reject } of this.#waiting.values()) reject(this.#failure);
        resolve(false);
      };
      this.#worker.on("error", fail).on("exit", fail);
      this.#worker.on("message", (reply: Reply) => {
        if (reply === "ready") return resolve(true);
        this.#waiting.get(reply.id)?.resolve(reply.outcome);
        this.#waiting.delete(reply.id);
      });
    });
  }

  run(task: Task, layout: ArenaLayout): Promise<Outcome> {
    this.#used = layout;
    return this.#ask(layout, task);
  }

  /** Closes the job's files, and makes the thread available again. */
  async giveBack(): Promise<void> {
    const layout = this.#used;
    this.#used = undefined;
    const outcome = layout && (await this.#ask(layout));
    this.#worker.unref();
    if (!this.#failure) idle.push(this);
    if (outcome?.failure) throw fromErrorRecord(outcome.failure.error);
  }

  #ask(layout: ArenaLayout, task?: Task): Promise<Outcome> {
    return new Promise((resolve, reject) => {
      if (this.#failure) throw this.#failure;
      const request: Request = { id: this.#requests++, layout, task };
      this.#worker.postMessage(request, task ? [task.program.code.buffer as ArrayBuffer] : []);
      this.#waiting.set(request.id, { resolve, reject });
    });
  }
}
