import { isNarrowFloat } from "../tensor/dtype.ts";
import type { Weights } from "./weights.ts";

/** What GPTQ, AWQ, bitsandbytes, compressed-tensors, MXFP4 and others store in place of a weight, or beside it. */
const QUANTIZER_TENSOR =
  /\.(qweight|weight_(packed|scale\w*)|absmax|quant_state\.\w+|SCB|W_q|codebooks|trellis|scales|_weight_\w+)$|_(scale_inv|blocks)$/;

export function isQuantized(weights: Weights): boolean {
  return [...weights].some(
    ([name, { value }]) =>
      QUANTIZER_TENSOR.test(name) ||
      isNarrowFloat(value.dtype) ||
      (/^u?int8$/.test(value.dtype) && /\.weight$/.test(name)),
  );
}
