// A trainer's tensors, as Python lists them.
import { RestitchError } from "../../errors.ts";
import type { Path } from "../../state/entry.ts";
import { fitsIn, formatBox, formatShape, type Shape } from "../../tensor/box.ts";
import { type DType, isDType } from "../../tensor/dtype.ts";

/** A box that the rank holds. `position` is where its bytes lie, with all the rank's boxes laid end to end. */
export type ListedPart = [offset: Shape, size: Shape, position: number];

export type ListedTensor = [path: Path, dtype: DType, shape: Shape, parts: ListedPart[], mustAgree: boolean | null];

/** The list is JSON of its own, which spares thousands of tensors the search for bytes in a message. */
export function parseTensors(json: Uint8Array): ListedTensor[] {
  const tensors: ListedTensor[] = JSON.parse(new TextDecoder().decode(json));
  for (const [path, dtype, shape, parts] of tensors) {
    const tensor = (): string => path.join(".");
    if (!isDType(dtype)) throw new RestitchError("unsupported", `${dtype} cannot be stored`, { tensor: tensor() });
    for (const [offset, size] of parts) {
      if (fitsIn({ offset, size }, shape)) continue;
      const reason = `${formatBox({ offset, size })} is not inside shape ${formatShape(shape)}`;
      throw new RestitchError("invalid", reason, { tensor: tensor() });
    }
  }
  return tensors;
}
