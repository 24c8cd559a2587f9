// Lets several lanes share a job whose sources must each be read in order, so that several are decoded at once.
import type { ByteSource } from "../tensor/source.ts";
import type { Assignment } from "./file-writer.ts";

/** Bounds the instructions that are compiled ahead, in search of a batch that can start. */
const MAX_HELD_CODE = 2 ** 18;
/** Batches that read this many sources keep the decoders busy by themselves, and each source holds a window. */
const MAX_RUNNING_SOURCES = 16;

interface Queued {
  readonly assignment: Assignment;
  readonly sources: readonly ByteSource[];
  /** The batches that read on where this one stops. */
  readonly followers: Queued[];
  waitsFor: number;
}

/** Hands out batches ahead of their turn, but each only after the earlier ones that read its serial sources have run. */
export class SerialQueue {
  readonly #supply: () => Promise<Assignment | undefined>;
  /** The last batch of each source that has not run yet. */
  readonly #last = new Map<ByteSource, Queued>();
  readonly #held = new Set<Queued>();
  readonly #ready: Queued[] = [];
  readonly #idleLanes: (() => void)[] = [];
  #heldCode = 0;
  #runningSources = 0;
  #isExhausted = false;
  #failure: { error: unknown } | undefined;

  constructor(supply: () => Promise<Assignment | undefined>) {
    this.#supply = supply;
  }

  async take(): Promise<Assignment | undefined> {
    while (!this.#failure) {
      const queued = this.#ready.shift();
      if (queued) return this.#start(queued);
      if (this.#isExhausted && this.#held.size === 0) break;
      if (this.#isExhausted || this.#heldCode >= MAX_HELD_CODE || this.#runningSources >= MAX_RUNNING_SOURCES) {
        await new Promise<void>((wake) => this.#idleLanes.push(wake));
        continue;
      }
      const assignment = await this.#supply();
      if (assignment) this.#add(assignment);
      else this.#isExhausted = true;
    }
    return undefined;
  }

  /** Fails the batches that will now never run, since their files wait for them. */
  fail(error: unknown): void {
    this.#failure ??= { error };
    for (const { assignment } of this.#held) assignment.fail(error);
    this.#wake();
  }

  #add(assignment: Assignment): void {
    const sources = assignment.batch.sources.filter(({ serial }) => serial);
    const earlier = new Set(sources.flatMap((source) => this.#last.get(source) ?? []));
    const queued = { assignment, sources, followers: [], waitsFor: earlier.size };
    for (const { followers } of earlier) followers.push(queued);
    for (const source of sources) this.#last.set(source, queued);
    this.#held.add(queued);
    this.#heldCode += assignment.batch.code.length;
    if (earlier.size === 0) this.#ready.push(queued);
    if (this.#failure) assignment.fail(this.#failure.error);
  }

  #start(queued: Queued): Assignment {
    const { assignment, sources, followers } = queued;
    this.#held.delete(queued);
    this.#heldCode -= assignment.batch.code.length;
    this.#runningSources += sources.length;
    const done = (): Promise<void> => {
      this.#runningSources -= sources.length;
      for (const source of sources) if (this.#last.get(source) === queued) this.#last.delete(source);
      for (const follower of followers) if (--follower.waitsFor === 0) this.#ready.push(follower);
      this.#wake();
      return assignment.done();
    };
    return { ...assignment, done };
  }

  #wake(): void {
    for (const wake of this.#idleLanes.splice(0)) wake();
  }
}
