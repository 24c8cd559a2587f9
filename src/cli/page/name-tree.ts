import type { ReportTensor } from "../report-data.ts";

/** The tensors whose names begin alike. Its children are found only when they are drawn. */
export class Branch {
  readonly tensors: readonly ReportTensor[];
  readonly bytes: number;
  /** The part of their names that all share. */
  readonly name: string;
  /** What `name` adds to its parent's. */
  readonly label: string;
  #children: Branch[] | undefined;

  constructor(tensors: readonly ReportTensor[], parentName = "") {
    this.tensors = tensors;
    this.bytes = tensors.reduce((sum, { bytes }) => sum + bytes, 0);
    this.name = commonName(tensors);
    this.label = this.name.slice(parentName.length).replace(/^\./, "");
  }

  /** Largest first. */
  get children(): readonly Branch[] {
    this.#children ??= this.#split().sort((a, b) => b.bytes - a.bytes);
    return this.#children;
  }

  #split(): Branch[] {
    if (this.tensors.length < 2) return [];
    const groups = new Map<string | ReportTensor, ReportTensor[]>();
    for (const tensor of this.tensors) {
      // A tensor that has the branch's own name stands alone, since several may have it.
      const key = tensor.name === this.name ? tensor : tensor.name.slice(0, partEnd(tensor.name, this.name.length));
      if (!groups.get(key)?.push(tensor)) groups.set(key, [tensor]);
    }
    return Array.from(groups.values(), (group) => new Branch(group, this.name));
  }
}

function partEnd(name: string, after: number): number {
  const dot = name.indexOf(".", after + 1);
  return dot < 0 ? name.length : dot;
}

function commonName(tensors: readonly ReportTensor[]): string {
  let common = tensors[0]?.name ?? "";
  for (const { name } of tensors) {
    while (common !== "" && !(name.startsWith(common) && (name[common.length] ?? ".") === "."))
      common = common.slice(0, Math.max(0, common.lastIndexOf(".")));
  }
  return common;
}
