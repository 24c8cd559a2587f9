import { groupBy } from "../../collections.ts";
import { type Fold, fold } from "../fold.ts";
import type { ReportTensor } from "../report-data.ts";

type Leaf = Fold<ReportTensor>;

/** Repeated layers and experts are one leaf, so that the map shows what the bytes are for. */
export function nameTree(tensors: readonly ReportTensor[]): Branch {
  const folds = fold(tensors, ({ dtype, shape }) => `${dtype}${shape}`);
  // Here a dot parts a name, so a range cannot have any.
  return new Branch(folds.map(({ name, items }) => ({ name: name.replace(/(?<=\d)\.\.(?=\d)/g, "–"), items })));
}

/** The leaves whose names begin alike. Its children are found only when they are drawn. */
export class Branch {
  readonly leaves: readonly Leaf[];
  readonly tensors: readonly ReportTensor[];
  readonly bytes: number;
  /** The part of their names that all share. */
  readonly name: string;
  /** What `name` adds to its parent's. */
  readonly label: string;
  #children: Branch[] | undefined;

  constructor(leaves: readonly Leaf[], parentName = "") {
    this.leaves = leaves;
    this.tensors = leaves.flatMap(({ items }) => items);
    this.bytes = this.tensors.reduce((sum, { bytes }) => sum + bytes, 0);
    this.name = commonName(leaves);
    this.label = this.name.slice(parentName.length).replace(/^\./, "");
  }

  /** Largest first. Those of a single leaf are its repeats. */
  get children(): readonly Branch[] {
    this.#children ??= this.#split().sort((a, b) => b.bytes - a.bytes);
    return this.#children;
  }

  #split(): Branch[] {
    if (this.leaves.length === 1) {
      const repeats = this.tensors.map((tensor) => ({ name: tensor.name, items: [tensor] }));
      return repeats.length > 1 ? new Branch(repeats).#split() : [];
    }
    // A leaf that has the branch's own name stands alone, since several may have it.
    const groups = groupBy(this.leaves, (leaf) =>
      leaf.name === this.name ? leaf : leaf.name.slice(0, partEnd(leaf.name, this.name.length)),
    );
    return Array.from(groups.values(), (group) => new Branch(group, this.name));
  }
}

function partEnd(name: string, after: number): number {
  const dot = name.indexOf(".", after + 1);
  return dot < 0 ? name.length : dot;
}

function commonName(leaves: readonly Leaf[]): string {
  let common = leaves[0]?.name ?? "";
  for (const { name } of leaves) {
    while (common !== "" && !(name.startsWith(common) && (name[common.length] ?? ".") === "."))
      common = common.slice(0, Math.max(0, common.lastIndexOf(".")));
  }
  return common;
}
