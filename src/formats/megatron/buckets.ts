// Where Megatron's distributed optimizer puts each parameter in a flat buffer, and which rank owns what.

export interface BufferParameter {
  /** Its elements on this model-parallel rank. */
  readonly count: number;
  /** A tied embedding under pipeline parallelism has a bucket to itself. */
  readonly ownBucket?: boolean;
}

export interface BucketRules {
  /** The ranks that share the buffer. */
  readonly ranks: number;
  /** A bucket closes once it spans this many elements. By default it never does. */
  readonly bucketSize?: number;
  /** Parameters start at multiples of this: 64 by default, and 1 before Megatron 0.8. */
  readonly alignment?: number;
  /** Buckets end at a multiple of both this and `ranks`. The default is 128. */
  readonly endAlignment?: number;
  /** Megatron 0.9 to 0.12 could count the padding before a tied embedding as content. */
  readonly padsBeforeOwnBucket?: boolean;
}

export interface Bucket<P> {
  /** Its length with the gaps between parameters, and without the padding at its end. This much is saved. */
  readonly length: number;
  /** Its length in memory, which the ranks share equally. */
  readonly paddedLength: number;
  /** Each with its first element's place in the bucket. */
  readonly members: readonly { readonly parameter: P; readonly start: number }[];
}

/** A run of one parameter's flat elements that a rank owns. */
export interface OwnedRange<P> {
  readonly parameter: P;
  /** Where it begins in the parameter. */
  readonly start: number;
  readonly length: number;
  /** Where it begins in the rank's slice of the bucket. */
  readonly inSlice: number;
}

export const PARAMETER_ALIGNMENT = 64;

export function roundUp(value: number, multiple: number): number {
  return Math.ceil(value / multiple) * multiple;
}

export function leastCommonMultiple(a: number, b: number): number {
  const divisor = (x: number, y: number): number => (y === 0 ? x : divisor(y, x % y));
  return (a / divisor(a, b)) * b;
}

/** `parameters` are in the order the model registers them. They are laid out last first, as gradients arrive. */
export function layOutBuckets<P extends BufferParameter>(parameters: readonly P[], rules: BucketRules): Bucket<P>[] {
  const { ranks, bucketSize = Number.POSITIVE_INFINITY, alignment = PARAMETER_ALIGNMENT, endAlignment = 128 } = rules;
  const endMultiple = leastCommonMultiple(ranks, endAlignment);
  const buckets: Bucket<P>[] = [];
  let members: { parameter: P; start: number }[] = [];
  let length = 0;
  const close = (): void => {
    if (members.length > 0) buckets.push({ length, paddedLength: roundUp(length, endMultiple), members });
    [members, length] = [[], 0];
  };
  for (const parameter of parameters.toReversed()) {
    length = roundUp(length, alignment);
    if (parameter.ownBucket) {
      if (rules.padsBeforeOwnBucket && length % ranks !== 0) length = roundUp(length, endMultiple);
      close();
    }
    members.push({ parameter, start: length });
    length += parameter.count;
    if (length >= bucketSize || parameter.ownBucket) close();
  }
  close();
  return buckets;
}

/** The layout that gives buckets of these saved lengths, if there is one. It needs no bucket size. */
export function fitBuckets<P extends BufferParameter>(
  parameters: readonly P[],
  lengths: readonly number[],
  alignment: number,
): Pick<Bucket<P>, "length" | "members">[] | undefined {
  const waiting = [...parameters];
  const buckets: Pick<Bucket<P>, "length" | "members">[] = [];
  for (const length of lengths) {
    const members: { parameter: P; start: number }[] = [];
    let end = 0;
    for (let next = waiting.at(-1); next && roundUp(end, alignment) + next.count <= length; next = waiting.at(-1)) {
      const start = roundUp(end, alignment);
      members.push({ parameter: waiting.pop() as P, start });
      end = start + next.count;
    }
    if (end !== length && !waiting.at(-1)?.ownBucket) return undefined;
    buckets.push({ length, members });
  }
  return waiting.length === 0 ? buckets : undefined;
}

/** What lies in one rank's equal slice of a bucket. Slices cut across parameters. */
export function ownedRanges<P extends BufferParameter>(
  bucket: Bucket<P>,
  rank: number,
  ranks: number,
): OwnedRange<P>[] {
  const sliceLength = bucket.paddedLength / ranks;
  const sliceStart = rank * sliceLength;
  return bucket.members.flatMap(({ parameter, start }) => {
    const from = Math.max(start, sliceStart);
    const to = Math.min(start + parameter.count, sliceStart + sliceLength);
    return to > from ? [{ parameter, start: from - start, length: to - from, inSlice: from - sliceStart }] : [];
  });
}

/** Each parameter's place once the buckets lie end to end without their end padding, as they do in a file. */
export function coalesce<P>(buckets: readonly Pick<Bucket<P>, "length" | "members">[]): {
  length: number;
  members: Bucket<P>["members"];
} {
  let length = 0;
  const members = buckets.flatMap((bucket) => {
    const base = length;
    length += bucket.length;
    return bucket.members.map(({ parameter, start }) => ({ parameter, start: base + start }));
  });
  return { length, members };
}
