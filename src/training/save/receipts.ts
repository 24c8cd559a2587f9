// A background save whose ranks cannot talk, and whose job may be dead: they leave receipts in the staging folder.
import { setTimeout as sleep } from "node:timers/promises";
import { failedOn, recordOf } from "../../comm/failure.ts";
import type { ProcessGroup } from "../../comm/process-group.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { type ErrorRecord, fromErrorRecord, RestitchError } from "../../errors.ts";
import { isAlive, type Owner } from "../../storage/liveness.ts";
import type { Place } from "../../storage/place.ts";
import { stagingFoldersAround } from "../../storage/staging/leftovers.ts";
import { Heartbeat, liveOwners, namesIn, ownerFile, PATIENCE_MS, readJson } from "../../storage/staging/owners.ts";
import type { StepWriter, Written } from "./commit.ts";

/** In a step's staging folder: the other ranks' heartbeats and receipts, and what rank 0 tells them. */
const RANKS_FOLDER = "ranks";
const [HANDED_OVER, FAILURE_FILE] = ["handed-over.json", "failure.json"];
/** The longest that a rank waits for one that is alive. */
const TIMEOUT_MS = 60 * 60_000;
/** Long enough for every rank to look once more. */
const NOTICE_MS = 5000;

interface Receipt<Share> {
  readonly version: 1;
  readonly result?: Written<Share>;
  readonly error?: ErrorRecord;
}

const receiptFile = (rank: number): string => `receipt-${rank}.json`;

/** Asks until `isOver`, ever less often, and gives false if the time runs out first. */
async function poll(isOver: () => Promise<boolean>, limit = TIMEOUT_MS): Promise<boolean> {
  for (const start = Date.now(); !(await isOver()); await sleep(Math.min(1000, 5 + (Date.now() - start) / 20))) {
    if (Date.now() - start > limit) return false;
  }
  return true;
}

/** Whether rank 0 has ended its work in a staging folder, or died. */
async function isAbandoned(folder: Place): Promise<boolean> {
  return (await liveOwners(folder, undefined, PATIENCE_MS)).length === 0;
}

/** A job that restarts may find its last save still being written by the sidecars of its former self. */
export async function awaitHandedOver(run: Place): Promise<void> {
  for (const { folder, target } of await stagingFoldersAround(run)) {
    // Another user's folder may be closed to this one.
    const names = await namesIn(folder).catch((): string[] => []);
    if (!names.includes(RANKS_FOLDER)) continue;
    if (await poll(() => isAbandoned(folder))) continue;
    throw new RestitchError("timeout", "an earlier job has been saving it for over an hour", { file: target.path });
  }
}

/** One rank's part in a save that commits by receipts. */
export class SaveByReceipts<Share> {
  readonly #writer: StepWriter<Share>;
  readonly #group: ProcessGroup;
  readonly #folder: Place;
  readonly #heartbeat: Heartbeat;

  constructor(group: ProcessGroup, writer: StepWriter<Share>) {
    [this.#group, this.#writer] = [group, writer];
    this.#folder = writer.folder.child(RANKS_FOLDER);
    this.#heartbeat = new Heartbeat(this.#folder, group.rank);
  }

  /** The last use of the group. Once it has returned on every rank, the save needs the job no more. */
  handOver(): Promise<void> {
    const enter = async (): Promise<void> => {
      await this.#writer.assertShared();
      await (this.#group.rank === 0 ? this.#write(HANDED_OVER, { version: 1 }) : this.#heartbeat.start());
    };
    return this.#writer.orDiscard(() =>
      this.#group.collectively(this.#writer.saving, enter).catch(async (error) => {
        await this.#heartbeat.stop().catch(() => {});
        throw error;
      }),
    );
  }

  /** Settles once the step is in place, or will never be. */
  async finish(): Promise<void> {
    const own = await this.#writer.writeOwn().then(
      (result): Receipt<Share> => ({ version: 1, result }),
      (error): Receipt<Share> => ({ version: 1, error: recordOf(error) }),
    );
    if (this.#group.rank === 0) return this.#writer.orDiscard(() => this.#commit(own));
    await this.#follow(own).finally(() => this.#heartbeat.stop().catch(() => {}));
  }

  async #commit(own: Receipt<Share>): Promise<void> {
    try {
      // Even after a failure, since a rank that still writes would bring the folder back.
      const ranks = [...Array(this.#group.size).keys()];
      const receipts = await mapConcurrently(ranks, async (rank) => (rank === 0 ? own : this.#receiptOf(rank)));
      const failed = ranks.filter((rank) => receipts[rank].error);
      if (failed.length > 0) throw this.#failure(failed, receipts[failed[0]].error as ErrorRecord);
      await this.#writer.commit(receipts.map(({ result }) => result as Written<Share>));
    } catch (error) {
      await this.#announce(error).catch(() => {});
      throw error;
    }
  }

  async #receiptOf(rank: number): Promise<Receipt<Share>> {
    let receipt: Receipt<Share> | undefined;
    const ended = await poll(async () => {
      const isAtWork = await this.#isAtWork(rank);
      receipt = await readJson(this.#folder.child(receiptFile(rank)));
      return receipt !== undefined || !isAtWork;
    });
    const error: ErrorRecord = ended
      ? { code: "io", reason: "it stopped before its files were written" }
      : { code: "timeout", reason: "it is still writing, an hour after rank 0" };
    return receipt ?? { version: 1, error };
  }

  /** With no room for the reason, the end of the heartbeat still says that it failed. Ranks answer by taking their receipts. */
  async #announce(error: unknown): Promise<void> {
    const failure: Receipt<Share> = { version: 1, error: recordOf(error) };
    await this.#write(FAILURE_FILE, failure).catch(() => {});
    await this.#writer.leave();
    await poll(async () => !(await namesIn(this.#folder)).some((name) => name.startsWith("receipt-")), NOTICE_MS);
  }

  /** A commit removes the receipts with the staging folder. */
  async #follow(own: Receipt<Share>): Promise<void> {
    const { rank } = this.#group;
    const receipt = this.#folder.child(receiptFile(rank));
    // A heartbeat after the commit would bring the folder back.
    await this.#heartbeat.hold();
    await this.#write(receipt.name, own).catch((error) => {
      throw this.#failure([rank], own.error ?? recordOf(error));
    });
    if (!(await poll(() => isAbandoned(this.#writer.folder)))) {
      throw this.#failure([0], {
        code: "timeout",
        reason: `it has not committed, an hour after rank ${rank} was done`,
      });
    }
    const failure = await readJson<Receipt<Share>>(this.#folder.child(FAILURE_FILE));
    if (!(await receipt.stat()) && own.result && (await this.#writer.isPublished(own.result))) return;
    await receipt.remove();
    if (failure?.error) throw fromErrorRecord(failure.error);
    throw this.#failure([0], { code: "io", reason: "it stopped before the commit" });
  }

  async #isAtWork(rank: number): Promise<boolean> {
    // A heartbeat replaces the file, which fails a read that had begun.
    const read = (): Promise<Owner | undefined> => readJson(this.#folder.child(ownerFile(rank)));
    return isAlive((await read()) ?? (await read()), PATIENCE_MS);
  }

  #write(name: string, receipt: Receipt<Share>): Promise<void> {
    return this.#folder.child(name).replace(JSON.stringify(receipt), { sync: false });
  }

  #failure(ranks: number[], first: ErrorRecord): RestitchError {
    return fromErrorRecord(failedOn(this.#writer.saving, ranks, first));
  }
}
