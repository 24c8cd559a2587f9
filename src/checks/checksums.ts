import { examples } from "../collections.ts";
import type { Slot } from "../engine/plan.ts";
import type { RestitchError } from "../errors.ts";
import { itemSize } from "../tensor/dtype.ts";
import { type ByteSource, type Identity, identityOf, type StoredSource } from "../tensor/source.ts";
import { chunksUnder, type Piece, piecesIn, tensorOver } from "../tensor/tensor.ts";
import type { Findings } from "./findings.ts";
import { contentOf } from "./pieces.ts";

function isInMemory({ bytes }: StoredSource): boolean {
  return bytes.address !== undefined && "buffer" in bytes.address;
}

/** The stored ranges of a checkpoint, each once, however many tensors and views of it lie in them. */
export class StoredRanges {
  /** The ranges that have a CRC, for the engine's `alsoCheck`. */
  readonly slots: Slot[] = [];
  #checkedBytes = 0;
  #uncheckedBytes = 0;
  readonly #users: Slot[] = [];
  readonly #known = new Map<string | ByteSource, Set<number>>();
  readonly #bareFiles = new Set<string>();
  readonly #failures = new Map<Identity, RestitchError>();

  /** Add the logical view first, so that damage is reported under its names. */
  add(slot: Slot): void {
    this.#users.push(slot);
    const { name, tensor } = slot;
    if (tensor.deferred) {
      for (const chunks of chunksUnder(tensor, (piece) => this.#count(piece)))
        this.slots.push({ name, tensor: chunks });
      return;
    }
    for (const piece of piecesIn(tensor).filter((it) => this.#count(it))) {
      const source = contentOf(piece) as StoredSource;
      this.slots.push({ name, tensor: tensorOver(source, [Math.ceil(source.length / itemSize(source.dtype))]) });
    }
  }

  /** Counts the range that a piece lies in, if it is new. Says whether it is that and has a CRC. */
  #count(piece: Piece): boolean {
    const source = contentOf(piece);
    if (source.kind !== "stored" || !this.#isNew(source)) return false;
    if (source.crc !== undefined) this.#checkedBytes += source.length;
    else {
      this.#uncheckedBytes += source.length;
      if (!isInMemory(source)) this.#bareFiles.add(source.bytes.name);
    }
    return source.crc !== undefined;
  }

  #isNew(source: StoredSource): boolean {
    // Views open a file each for itself, so files go by name. Decoded bytes have their file's name and other positions.
    const key = source.bytes.serial || isInMemory(source) ? source.bytes : source.bytes.name;
    const known = this.#known.get(key) ?? new Set();
    if (known.has(source.position)) return false;
    this.#known.set(key, known.add(source.position));
    return true;
  }

  readonly onDamage = (error: RestitchError, source: StoredSource): void => {
    this.#failures.set(identityOf(source), error);
  };

  /** A CRC cannot tell where in its range the damage is, so every tensor that lies there is named. */
  report(findings: Findings): void {
    findings.checksummedBytes += this.#checkedBytes;
    for (const { name, tensor } of this.#failures.size > 0 ? this.#users : []) {
      for (const piece of piecesIn(tensor)) {
        const error = this.#failures.get(identityOf(contentOf(piece)));
        if (error) findings.addError("checksum", error, name, piece);
      }
    }
    if (this.#bareFiles.size === 0) return;
    const files = examples(Array.from(this.#bareFiles, (file) => file.slice(file.lastIndexOf("/") + 1)));
    findings.unchecked.add(
      `${this.#uncheckedBytes} bytes of tensors have no checksum, so a changed value there goes unnoticed (${files})`,
    );
  }
}
