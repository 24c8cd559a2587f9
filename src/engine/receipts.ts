// What is finished in a staging folder: files, so that a run can resume, and ranks, so that the last can commit.
import { hostname, uptime } from "node:os";
import { setTimeout } from "node:timers/promises";
import { mapConcurrently } from "../concurrency.ts";
import { RestitchError } from "../errors.ts";
import { isAlive, type Owner } from "../storage/liveness.ts";
import type { Place } from "../storage/place.ts";
import { RECEIPTS_FOLDER, syncFolders } from "../storage/staging/files.ts";
import { namesIn, readJson } from "../storage/staging/owners.ts";
import type { Staging } from "../storage/staging/staging.ts";
import { lastChange } from "./fingerprint.ts";
import type { Plan, PlannedFile } from "./plan.ts";

interface FileReceipt {
  readonly version: 1;
  /** Whether the sources' checksums were checked. */
  readonly checked: boolean;
  /** When its sources had last been changed. */
  readonly changed?: number;
  /** For a file that was not synced, and so lasts only until this machine restarts. */
  readonly cachedOn?: { readonly host: string; readonly bootTime: number };
}

/** Clocks are adjusted, so two readings of the boot time differ a little. */
const BOOT_TIME_SLACK_MS = 10_000;
/** How long a claim may stay half written before its writer counts as dead. */
const TORN_CLAIM_MS = 2000;

const bootTime = (): number => Date.now() - 1000 * uptime();

export class Receipts {
  readonly #staging: Staging;
  readonly #numbers: Map<PlannedFile, number>;
  readonly #checked: boolean;
  readonly #plan: Plan;
  readonly #folder: Place;
  readonly #claim: Place;

  constructor(staging: Staging, plan: Plan, checked: boolean) {
    this.#staging = staging;
    this.#numbers = new Map(plan.map((file, number) => [file, number]));
    this.#checked = checked;
    this.#plan = plan;
    this.#folder = staging.folder.child(RECEIPTS_FOLDER);
    this.#claim = staging.folder.child("commit.json");
  }

  async addFile(file: PlannedFile): Promise<void> {
    const { sync, target } = this.#staging;
    const cachedOn = sync || target.storage.uploads ? undefined : { host: hostname(), bootTime: bootTime() };
    const receipt: FileReceipt = { version: 1, checked: this.#checked, changed: lastChange([file]), cachedOn };
    await this.#receiptOf(file).write(JSON.stringify(receipt), { sync: false });
  }

  /** Those of `files` that must still be written. Their receipts are void from here on. */
  async unfinished(files: Plan, resume: boolean): Promise<Plan> {
    if (!(await this.#folder.stat())) return files;
    const finished = await mapConcurrently(files, async (file) => {
      if (resume && (await this.#holds(file))) return true;
      await this.#receiptOf(file).remove();
      return false;
    });
    // One that came back after a power cut would vouch for a file that is half written again.
    await syncFolders(this.#staging, this.#folder);
    return files.filter((_, index) => !finished[index]);
  }

  async #holds(file: PlannedFile): Promise<boolean> {
    const receipt = await readJson<FileReceipt>(this.#receiptOf(file));
    if (receipt?.version !== 1 || (this.#checked && !receipt.checked)) return false;
    const { cachedOn, changed } = receipt;
    if (changed !== undefined && changed !== lastChange([file])) return false;
    // An unsynced file will not do for a synced output either.
    const lasts =
      !cachedOn ||
      (!this.#staging.sync &&
        cachedOn.host === hostname() &&
        Math.abs(cachedOn.bootTime - bootTime()) < BOOT_TIME_SLACK_MS);
    return lasts && (await this.#staging.files.sizeOf(file.name)) === file.size;
  }

  #receiptOf(file: PlannedFile): Place {
    return this.#folder.child(`file-${this.#numbers.get(file)}.json`);
  }

  /** A rank that has said that it is done is not run again, so its files must outlast a power cut. */
  async #addRank(rank: number, files: Plan, changed: number): Promise<void> {
    const staging = this.#staging;
    await this.#staging.files.flush(files);
    await this.#folder.child(`rank-${rank}.json`).replace(JSON.stringify({ version: 1, changed }), staging);
    await syncFolders(staging, this.#folder, staging.folder, staging.folder.parent);
  }

  removeRank(rank: number): Promise<void> {
    return this.#folder.child(`rank-${rank}.json`).remove();
  }

  /** The ranks that have not finished; `undefined` if the folder is gone, as it is once one of them has committed. */
  async #pendingRanks(ranks: readonly number[]): Promise<number[] | undefined> {
    const names = new Set(await namesIn(this.#folder));
    return names.size === 0 ? undefined : ranks.filter((rank) => !names.has(`rank-${rank}.json`));
  }

  /** Whether this rank is the one to commit. It takes over from an earlier run of itself, or from a dead rank. */
  async #claimCommit(rank: number): Promise<boolean> {
    const claim = this.#claim;
    const { owner } = this.#staging.heartbeat;
    const read = (): Promise<(Owner & { rank: number }) | undefined> => readJson(claim);
    let earlier = await read();
    if (!earlier && (await claim.stat())) {
      await setTimeout(TORN_CLAIM_MS);
      earlier = await read();
      if (!earlier) await claim.remove();
    }
    if (earlier && earlier.token !== owner.token && (earlier.rank === rank || !isAlive(earlier))) await claim.remove();
    try {
      await claim.write(JSON.stringify({ ...owner, rank }), { sync: false, exclusive: true });
      return true;
    } catch (error) {
      if (!(error instanceof RestitchError) || error.code !== "exists") throw error;
      // A retried request can run into its own first attempt.
      return (await readJson<Owner>(claim))?.token === owner.token;
    }
  }

  /** Gives up the claim, and has these ranks look at their files again. */
  async #recall(ranks: readonly number[]): Promise<void> {
    await mapConcurrently(ranks, (rank) => this.removeRank(rank));
    await this.#claim.remove();
  }

  /** Records that this rank is done, and gives the ranks still to finish, unless it falls to this one to commit. */
  async signOff(rank: number, worldSize: number, files: Plan): Promise<number[] | "commit"> {
    const staging = this.#staging;
    const ranks = [...Array(worldSize).keys()];
    // A file that is merely copied has one writer, so each machine may have its own config or tokenizer.
    const changed = lastChange(this.#plan.filter(({ segments: [, second] }) => second));
    // A heartbeat after another rank has committed would bring the folder back.
    await staging.heartbeat.pause();
    await this.#addRank(rank, files, changed);
    const pending = await this.#pendingRanks(ranks);
    if (pending?.length !== 0 || !(await this.#claimCommit(rank))) return pending ?? [];
    if ((await this.#pendingRanks(ranks))?.length !== 0) {
      // Another rank committed in between, and our claim made the folder again.
      await staging.folder.remove();
      return [];
    }
    const receipts = await mapConcurrently(ranks, (each) =>
      readJson<{ changed?: number }>(this.#folder.child(`rank-${each}.json`)),
    );
    const stale = ranks.filter((each) => (receipts[each]?.changed ?? changed) !== changed);
    if (stale.length > 0) {
      await this.#recall(stale);
      throw new RestitchError("invalid", `the source's files have changed since rank ${stale.join(", ")} read them`, {
        hint: "Run each such rank again. All ranks must read one copy of the source",
      });
    }
    if (await staging.firstMissing(this.#plan)) {
      // Receipts have outlived their files, as after a crash in the cleaning up of an earlier commit.
      const others = ranks.filter((other) => other !== rank);
      await this.#recall(others);
      if (others.length > 0) return others;
    }
    await staging.heartbeat.start();
    return "commit";
  }
}
