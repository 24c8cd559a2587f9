import { examples } from "../collections.ts";
import { Comparison } from "../engine/probes.ts";
import { pieceAsTensor } from "../state/checks.ts";
import type { Entry, TensorEntry } from "../state/entry.ts";
import { volume } from "../tensor/box.ts";
import { itemSize } from "../tensor/dtype.ts";
import { rootOf } from "../tensor/source.ts";
import { hasSurplus, type Piece, sameView } from "../tensor/tensor.ts";
import type { Findings } from "./findings.ts";
import { contentOf, fileOf, readableReplicas } from "./pieces.ts";

/** The recorded CRC of a piece that fills its stored range, with the order of its elements there. */
function signature(piece: Piece): { crc: number; order: string } | undefined {
  const [root, content] = [rootOf(piece.source), contentOf(piece)];
  const inner = root.kind === "packed" ? root.content : undefined;
  if (content.kind !== "stored" || content.crc === undefined || root !== piece.source) return undefined;
  if ((inner && inner.source !== content) || volume(piece.size) * itemSize(content.dtype) !== content.length)
    return undefined;
  return { crc: content.crc, order: [piece.start, piece.strides, inner?.start, inner?.strides].join(" ") };
}

interface Pair {
  readonly entry: Entry;
  readonly copies: readonly [Piece, Piece];
  /** Missing where the recorded CRCs already show a difference. */
  readonly comparison?: Comparison;
}

/** Holds each copy of some elements to the first. Recorded CRCs decide where they can, and values elsewhere. */
export class ReplicaCheck {
  readonly #pairs: Pair[] = [];

  /** Containers must be open. Pieces over `maxBytes` are not compared by value. */
  constructor(entries: readonly TensorEntry[], maxBytes = Number.POSITIVE_INFINITY) {
    for (const entry of entries.filter(({ value }) => hasSurplus(value))) {
      for (const [first, ...others] of readableReplicas(entry.value)) {
        const fits = volume(first.size) * itemSize(entry.value.dtype) <= maxBytes;
        for (const other of others) {
          const [one, two] = [signature(first), signature(other)];
          const isDecided = one !== undefined && one.order === two?.order;
          if (isDecided ? one.crc === two.crc : !fits || sameView(first, other)) continue;
          const [a, b] = [first, other].map((piece) => ({ name: entry.name, tensor: pieceAsTensor(piece) }));
          this.#pairs.push({ entry, copies: [first, other], comparison: fits ? new Comparison(a, b) : undefined });
        }
      }
    }
  }

  get probes(): Comparison[] {
    return this.#pairs.flatMap(({ comparison }) => comparison ?? []);
  }

  report(findings: Findings, isLearned: (entry: Entry) => boolean): void {
    const perRank = new Set<string>();
    for (const { entry, copies, comparison } of this.#pairs) {
      if (comparison?.count === 0) continue;
      if (!isLearned(entry)) {
        perRank.add(entry.name);
        continue;
      }
      const [first, other] = copies.map((piece) => fileOf(piece)?.name);
      const isStep = entry.role?.kind === "optimizer" && entry.role.state === "step";
      const extent = comparison ? `, by up to ${comparison.absolute.value.toPrecision(3)}` : "";
      findings.add({
        kind: isStep ? "mixed-steps" : "replicas",
        reason: `${isStep ? "the files are from mixed steps: " : ""}its replicas differ, here and in ${first}${extent}`,
        file: other,
        tensor: entry.name,
        region: copies[1],
        hint: "The files may be from different saves, or the ranks had drifted apart",
      });
    }
    if (perRank.size > 0) {
      findings.warnings.add(
        `ranks hold different values, as they may for buffers, of ${examples([...perRank])}; the first rank's are used`,
      );
    }
  }
}
