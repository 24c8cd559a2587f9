import { entriesOf } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import type { ValueCheck } from "../../state/checks.ts";
import { sameShape } from "../../tensor/box.ts";
import { isFloat } from "../../tensor/dtype.ts";
import { cast, Tensor } from "../../tensor/tensor.ts";
import type { ModelStates } from "./model-states.ts";

/** Norms and biases are under this, and are enough to tell two steps apart. */
const SMALL_BYTES = 2 ** 16;

/**
 * In stages 1 and 2, and in DeepSpeed's Universal conversions of them, `module` holds the masters rounded, which ties
 * the model's file to the optimizer's. The weights are the masters either way, so the small ones guard only the step
 * counter, and the others are left to `verify`.
 */
export function masterChecks({ saved }: ModelStates, masters: ReadonlyMap<string, Tensor>, file: string): ValueCheck[] {
  const module = entriesOf(saved.get("module"));
  return [...masters].flatMap(([name, master]): ValueCheck | [] => {
    const weight = module?.get(name);
    const isCopy = weight instanceof Tensor && weight.count > 1 && sameShape(weight.shape, master.shape);
    if (!isCopy || !isFloat(weight.dtype) || !isFloat(master.dtype)) return [];
    const failure = (where: string): RestitchError => {
      const reason = `its master, rounded to ${weight.dtype}, differs from the weight in \`module\` ${where}`;
      const hint = `The model's file and the optimizer's may be from mixed steps. ${option("weightsOnly")} takes the masters alone`;
      return new RestitchError("damaged", reason, { file, tensor: `model.${name}`, hint });
    };
    const guards = master.byteLength <= SMALL_BYTES ? ["global_steps"] : [];
    return { guards, equal: [cast(master, weight.dtype), weight], failure };
  });
}
