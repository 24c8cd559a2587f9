// Which stored CRCs a job checks.
import { getOrInsert } from "../collections.ts";
import { volume } from "../tensor/box.ts";
import { itemSize } from "../tensor/dtype.ts";
import { type Identity, identityOf, rootOf, type Source } from "../tensor/source.ts";
import { SourceMap } from "../tensor/source-map.ts";
import { CrcCheck } from "./checksums.ts";
import type { Slot } from "./plan.ts";

/** A job that reads extra bytes for its checks at all can always afford this many for one. */
const CHEAP_REST_BYTES = 2 ** 20;

export class CheckLedger {
  /** Those that have not passed. */
  readonly open = new Map<Identity, CrcCheck>();
  readonly passed = new SourceMap<true>();
}

export interface CheckOptions {
  /**
   * Check the stored CRC of each range of which the job takes at least this share, reading the rest for the purpose.
   * The default, 1, checks only what is read in full anyway; `Infinity` checks nothing.
   */
  checkShare?: number;
  /**
   * Checks that go on across jobs, for ranks that each read part of a range. A job that writes adds what it reads to
   * them, and reads nothing more. A job that only examines completes those of `alsoCheck`.
   */
  sharedChecks?: CheckLedger;
}

export class JobChecks {
  readonly #share: number;
  readonly #ledger: CheckLedger;
  readonly #isShared: boolean;
  /** Those of the ledger that this job has a part in. */
  readonly #open: CheckLedger["open"];

  constructor({ sharedChecks, checkShare = sharedChecks ? 0 : 1 }: CheckOptions) {
    this.#share = checkShare;
    this.#ledger = sharedChecks ?? new CheckLedger();
    this.#isShared = sharedChecks !== undefined;
    this.#open = sharedChecks ? new Map() : this.#ledger.open;
  }

  get isOff(): boolean {
    return this.#share > 1;
  }

  get(source: Source): CrcCheck | undefined {
    return this.#open.get(identityOf(source));
  }

  values(): Iterable<CrcCheck> {
    return this.#open.values();
  }

  /** Notes what these opened tensors take of each range that has a CRC. Gives the check of each piece that has one. */
  add(slots: Iterable<Slot>): CrcCheck[] {
    const checks: CrcCheck[] = [];
    for (const { name, tensor } of this.isOff ? [] : slots) {
      for (const piece of tensor.pieces) {
        const root = rootOf(piece.source);
        const identity = identityOf(root);
        if (root.kind !== "stored" || root.crc === undefined || this.#ledger.passed.get(identity)) continue;
        const check = getOrInsert(this.#ledger.open, identity, () => new CrcCheck(root, name, this.#isShared));
        if (this.#isShared) this.#open.set(identity, check);
        check.used += volume(piece.size) * itemSize(root.dtype);
        checks.push(check);
      }
    }
    return checks;
  }

  /** Whether the job takes enough of the range, by what has been added so far. */
  isWorthwhile({ used, length }: CrcCheck): boolean {
    return used >= this.#share * length || (this.#share < 1 && length - used <= CHEAP_REST_BYTES);
  }

  /** Call it once all that the job reads has been added. */
  waiveTheRest(): void {
    for (const [identity, check] of this.#open) {
      if (check.isClaimed || this.isWorthwhile(check)) continue;
      check.isWaived = true;
      this.#open.delete(identity);
    }
  }

  /** Of a check that has passed, only that fact is kept. */
  retire({ source }: CrcCheck): void {
    const identity = identityOf(source);
    this.#open.delete(identity);
    this.#ledger.open.delete(identity);
    this.#ledger.passed.set(identity, true);
  }
}
