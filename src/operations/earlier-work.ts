// What other runs have left for a conversion's destination.
import { RestitchError } from "../errors.ts";
import { option } from "../option-names.ts";
import type { Place } from "../storage/place.ts";
import {
  clear,
  type FoundFolder,
  hasReceipts,
  isResumable,
  stagingFoldersAround,
  stagingFoldersOf,
} from "../storage/staging/leftovers.ts";
import { ownerFile, takeOver } from "../storage/staging/owners.ts";
import { stillRunning } from "../storage/staging/staging.ts";

export class EarlierWork {
  readonly #destination: Place;
  readonly #target: Place;
  readonly #key: string;
  readonly #rank: number | undefined;

  /** `target` is the destination, or a step in it. `key` names the plan. */
  constructor(destination: Place, target: Place, key: string, rank: number | undefined) {
    [this.#destination, this.#target, this.#key, this.#rank] = [destination, target, key, rank];
  }

  /** Makes sure that the jobs have stopped whose work this one resumes, or with `restart` discards. */
  async takeOver({ restart, signal }: { restart?: boolean; signal?: AbortSignal }): Promise<void> {
    for (const { key, folder } of await stagingFoldersOf(this.#target)) {
      const isWanted = key === this.#key ? this.#rank === undefined : restart;
      if (isWanted && !(await takeOver(folder, signal))) throw stillRunning(this.#target);
    }
  }

  /** Settles the commits that were cut short, and says whether one of this plan had put its output in place. */
  async recover(): Promise<boolean> {
    // Another rank may be between its heartbeat and its receipt.
    const isShared = ({ key }: FoundFolder): boolean => this.#rank !== undefined && key === this.#key;
    const committed = await this.#clear((staging) => isShared(staging) || hasReceipts(staging));
    return committed.includes(this.#key);
  }

  /** For a destination that is taken: removes what is left of this plan, unless a rerun could still use it. */
  async clearSpent(): Promise<void> {
    await this.#clear((staging) => staging.key !== this.#key || isResumable(staging));
  }

  async assertSamePlan(): Promise<void> {
    for (const staging of await stagingFoldersOf(this.#target)) {
      if (staging.key === this.#key || !(await hasReceipts(staging))) continue;
      const reason =
        "another plan has unfinished work for it: the source's path or files, the options or the world size differ";
      const hint = `Repeat that run's source and options, or pass ${option("restart")} to discard its work`;
      throw new RestitchError("exists", reason, { file: this.#target.path, hint });
    }
  }

  async #clear(keep: (staging: FoundFolder) => boolean | Promise<boolean>): Promise<string[]> {
    const found = await stagingFoldersAround(this.#destination);
    const own = found.filter(({ key }) => key === this.#key);
    const others = found.filter(({ key }) => key !== this.#key);
    const clearing = { target: this.#target, keep };
    await clear(others, clearing);
    return clear(own, { ...clearing, ownerFile: this.#rank === undefined ? undefined : ownerFile(this.#rank) });
  }
}
