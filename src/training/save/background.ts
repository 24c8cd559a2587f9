import type { ProcessGroup } from "../../comm/process-group.ts";

/** A promise that notes whether anyone has asked for its outcome. */
class Watched extends Promise<void> {
  watched = false;

  static override get [Symbol.species](): PromiseConstructor {
    return Promise;
  }

  // biome-ignore lint/suspicious/noThenProperty: it is a promise
  override then<A = void, B = never>(...handlers: Parameters<typeof Promise.prototype.then<A, B>>): Promise<A | B> {
    this.watched = true;
    return super.then(...handlers);
  }
}

/** A save in flight. Its failure reaches the caller once: through `committed`, or else from the next call. */
export class BackgroundSave {
  readonly committed: Watched;
  readonly #outcome: Promise<{ error: unknown } | undefined>;

  constructor(work: Promise<void>) {
    this.committed = new Watched((resolve) => resolve(work));
    this.#outcome = this.committed.then(
      () => undefined,
      (error) => ({ error }),
    );
    this.committed.watched = false;
  }

  /** Waits for it. A save fails on all ranks alike, and so all throw here or none does. */
  async settle(group: ProcessGroup): Promise<void> {
    const failure = await this.#outcome;
    if (!failure) return;
    const watched = await group.allGather(this.committed.watched).catch(() => [this.committed.watched]);
    if (!watched.includes(true)) throw failure.error;
  }
}
