/** The greatest difference between two tensors by some measure. */
export interface GreatestDifference {
  /** How large it is. A NaN or an infinity on one side alone makes it infinite. */
  readonly value: number;
  /** The index of the first element with that difference. */
  readonly at: readonly number[];
}

/** One way in which something that both checkpoints hold differs. */
export type Difference =
  | {
      /** The tensor's or object's name. */
      readonly name: string;
      /** `object` also covers a name that is a tensor on one side only. */
      readonly kind: "shape" | "dtype" | "object";
      /** What the first checkpoint has, as text. */
      readonly a: string;
      /** What the second has. */
      readonly b: string;
    }
  | {
      /** The tensor's name. */
      readonly name: string;
      readonly kind: "values";
      /** How many elements are not within the tolerance. */
      readonly count: number;
      /** How many elements there are. */
      readonly total: number;
      /** The greatest `|a - b|` among those that count. */
      readonly absolute: GreatestDifference;
      /** The greatest `|a - b| / |b|` among them. */
      readonly relative: GreatestDifference;
    };

const KIND_ORDER = ["shape", "values", "dtype", "object"];

export function worstFirst(differences: readonly Difference[]): Difference[] {
  const size = (difference: Difference): number => (difference.kind === "values" ? difference.absolute.value : 0);
  return differences.toSorted(
    (a, b) => KIND_ORDER.indexOf(a.kind) - KIND_ORDER.indexOf(b.kind) || size(b) - size(a) || 0,
  );
}
