// Megatron pads the vocabulary for its TP. The padding rows are trained, and take part in the softmax.

import type { Report } from "../../state/report.ts";
import { zeros } from "../../storage/zeros.ts";
import { concat } from "../../tensor/compose.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Args } from "./args.ts";
import { roundUp } from "./buckets.ts";

const DEFAULT_DIVISOR = 128;

/** `args` with the padded size for their TP, and a divisor from which Megatron works out that same size. */
export function withPaddedVocabulary(args: Args, rows: number, sourceTp: number, report: Report): Args {
  const { tp } = args.degrees;
  const divisor = args.number("make_vocab_size_divisible_by") ?? DEFAULT_DIVISOR;
  const wasPadded = args.number("padded_vocab_size") === rows;
  // Rows are never cut off, because `vocab_size` need not be the tokenizer's full size.
  const padded = wasPadded && rows % tp === 0 ? rows : roundUp(rows, divisor * tp);
  if (wasPadded && padded !== rows) {
    report.warn(
      `TP ${tp} does not divide the vocabulary of ${rows} rows, so it is padded to ${padded}: ` +
        "the new rows take part in the softmax, and the loss will change",
    );
  }
  const tokens = args.number("vocab_size");
  const gives = (candidate: number): boolean =>
    tokens === undefined
      ? candidate * tp === divisor * sourceTp || !wasPadded
      : roundUp(tokens, candidate * tp) === padded;
  const candidates = [divisor, (divisor * sourceTp) / tp].filter(
    (it) => Number.isInteger(it) && padded % (it * tp) === 0,
  );
  return args.with({ padded_vocab_size: padded, make_vocab_size_divisible_by: candidates.find(gives) ?? padded / tp });
}

export function padRows(tensor: Tensor, rows: number): Tensor {
  const missing = rows - tensor.shape[0];
  return missing > 0 ? concat([tensor, zeros(tensor.dtype, tensor.shape.with(0, missing))], 0) : tensor;
}
