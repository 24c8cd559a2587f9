// Names the parameters of stored optimizer state. Our files record them; for Megatron's they are inferred, then checked.

import { entriesOf, lookup, type PyValue } from "../../encodings/pickle/values.ts";
import type { ReadOptions } from "../../engine/read.ts";
import { attempt, RestitchError } from "../../errors.ts";
import { assertChecksPass, type ValueCheck } from "../../state/checks.ts";
import { MASTER } from "../../state/optimizer.ts";
import { formatShape, isShape, sameShape } from "../../tensor/box.ts";
import { isDType, isFloat } from "../../tensor/dtype.ts";
import { cast, Tensor } from "../../tensor/tensor.ts";
import { keyOf, type MegatronParameter } from "./parameters.ts";

/** One parameter's stored states, each in its shape. */
export interface NamedState {
  readonly parameter: MegatronParameter;
  readonly states: ReadonlyMap<string, Tensor>;
  /** Whether the file gave no name, so that this one follows from the job's order of parameters. */
  readonly inferred: boolean;
}

/** With its place in a flat array, or its index in an optimizer. */
export type PlacedParameter = MegatronParameter & { readonly at: number };

export interface NameRecord {
  /** How many ranks shared the parameters out, where that shapes the file. */
  readonly ranks?: number;
  readonly parameters: readonly PlacedParameter[];
}

const VERSION = 1;

export function formatNames({ ranks, parameters }: NameRecord): string {
  const fields = ["version", "ranks", "parameters", "name", "chunk", "expertParallel", "dtype", "shape", "at"];
  return JSON.stringify({ version: VERSION, ranks, parameters }, fields);
}

export function parseNames(text: PyValue): NameRecord {
  const record: (NameRecord & { version: number }) | undefined = attempt(() => JSON.parse(text as string));
  if (record && record.version > VERSION)
    throw new RestitchError("unsupported", `its names are of version ${record.version}`, { hint: "Upgrade restitch" });
  const isSound = (it: PlacedParameter | undefined): boolean =>
    typeof it?.name === "string" && isDType(it.dtype) && isShape(it.shape) && isShape([it.at, it.chunk ?? 0]);
  if (Array.isArray(record?.parameters) && record.parameters.every(isSound)) return record;
  throw new RestitchError("damaged", "its record of parameter names cannot be read");
}

/** Each master must round to the weight in `modelFile`. Gives a warning where that cannot be tried. */
export async function proveNames(
  found: readonly NamedState[],
  modelFile: PyValue | undefined,
  options: ReadOptions,
): Promise<string[]> {
  const checks: ValueCheck[] = [];
  const unproven: string[] = [];
  for (const { parameter, states } of found.filter(({ inferred }) => inferred)) {
    const { name, chunk = 0, shape, dtype } = parameter;
    const failure = (reason: string): RestitchError =>
      new RestitchError("invalid", `the optimizer state, which has no names, is not this parameter's: ${reason}`, {
        file: options.origin,
        tensor: keyOf(parameter),
        hint: "List the parameters as the job that saved it did, in the order that its model registers them",
      });
    const model = entriesOf(lookup(modelFile, `model${chunk}`) ?? lookup(modelFile, "model"));
    const [master, weight] = [states.get(MASTER), model?.get(name)];
    if (model && weight === undefined) throw failure("the saved model has no such weight");
    if (weight instanceof Tensor && !sameShape(weight.shape, shape))
      throw failure(`the saved weight has shape ${formatShape(weight.shape)}`);
    if (master?.dtype === "float32" && weight instanceof Tensor && isFloat(weight.dtype) && isFloat(dtype)) {
      const differs = (where: string): RestitchError =>
        failure(`its master does not round to the saved weight ${where}`);
      checks.push({ guards: [name], equal: [cast(master, weight.dtype), weight], failure: differs });
    } else {
      unproven.push(keyOf(parameter));
    }
  }
  await assertChecksPass(checks, options);
  if (unproven.length === 0) return [];
  const why = modelFile === undefined ? "no model file lies beside it" : "they are FP8 or have no float32 master";
  return [`only lengths were checked for the state of ${unproven.length} parameters, such as ${unproven[0]}: ${why}`];
}
