/** A rank's place in a binomial tree whose root is 0. Each subtree is a range of ranks. */
export interface TreeNode {
  parent: number | undefined;
  /** In rank order. A child's subtree runs from `rank` up to, and not including, `end`. */
  children: { rank: number; end: number }[];
  /** The number of ranks above this one. */
  depth: number;
}

export function treeNode(rank: number, size: number): TreeNode {
  const span = rank === 0 ? size : rank & -rank;
  const children: TreeNode["children"] = [];
  for (let step = 1; step < span && rank + step < size; step *= 2) {
    children.push({ rank: rank + step, end: Math.min(rank + 2 * step, size) });
  }
  let depth = 0;
  for (let above = rank; above > 0; above &= above - 1) depth++;
  return { parent: rank === 0 ? undefined : rank - span, children, depth };
}
