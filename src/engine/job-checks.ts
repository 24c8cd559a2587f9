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

export type SharedChecks = Map<Identity, CrcCheck>;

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
  sharedChecks?: SharedChecks;
}

export class JobChecks {
  readonly #share: number;
  readonly #shared: SharedChecks | undefined;
  readonly #open = new Map<Identity, CrcCheck>();
  /** All that is kept of a check once it has passed and been retired. */
  readonly #passed = new SourceMap<true>();

  constructor({ sharedChecks, checkShare = sharedChecks ? 0 : 1 }: CheckOptions) {
    this.#share = checkShare;
    this.#shared = sharedChecks;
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
        if (root.kind !== "stored" || root.crc === undefined || this.#passed.get(identity)) continue;
        const shared = this.#shared;
        const check = getOrInsert(shared ?? this.#open, identity, () => new CrcCheck(root, name, shared !== undefined));
        if (shared) this.#open.set(identity, check);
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

  retire({ source }: CrcCheck): void {
    this.#open.delete(identityOf(source));
    this.#passed.set(identityOf(source), true);
  }
}
