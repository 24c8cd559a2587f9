// LoRA on fused experts, which peft adapts through `target_parameters`. One pair of factors serves a whole stack:
// A is [experts × rank, n], and B is [m, rank × experts].

import { plusProduct } from "../../engine/computed.ts";
import { RestitchError } from "../../errors.ts";
import type { Weights } from "../../models/weights.ts";
import type { TensorEntry } from "../../state/entry.ts";
import { formatShape, sameShape } from "../../tensor/box.ts";
import { reshape, select, split } from "../../tensor/compose.ts";
import { permute } from "../../tensor/primitives.ts";
import { type Adapter, assertMergeable, mismatch, type Update } from "./adapter.ts";
import { parametersTargeted, scaleOf } from "./config.ts";
import { type Factors, wrappedModule } from "./names.ts";

/** The order in which transformers' experts register their parameters, and so peft wraps them, from the inside. */
const ORDER = ["gate_up_proj", "gate_proj", "up_proj", "down_proj"];
/** These tell peft that their experts are [in, out]. */
const TRANSPOSED = /^(gpt_oss|openai_privacy_filter)$/;

interface Stack {
  /** In the adapter's names. */
  readonly parameter: string;
  readonly weight: TensorEntry;
  readonly factors: Factors;
}

/** The updates of each expert, by the base's name for their stack. */
export function expertUpdates(
  base: Weights,
  adapter: Adapter,
  keys: readonly string[],
  nameInBase: (name: string) => string,
  modelType: string,
): Map<string, Update[]> {
  const modules = new Set(keys.map(wrappedModule));
  const stacks = [...modules].flatMap((module) => stacksIn(module, base, adapter, nameInBase));
  const oblong = stacks.find((stack) => fits(stack, true) !== fits(stack, false));
  return new Map(
    stacks.map((stack) => {
      const { parameter, weight, factors } = stack;
      const [experts, ...shape] = weight.value.shape;
      const isSquare = shape[0] === shape[1];
      const isTransposed = !isSquare ? fits(stack, true) : oblong ? fits(oblong, true) : transposes(adapter, modelType);
      const scale = scaleOf(adapter.config, parameter, factors, experts);
      const [height, ranks] = factors.b.value.shape;
      const allA = reshape(factors.a.value, [experts, ranks / experts, factors.a.value.shape[1]]);
      const allB = reshape(factors.b.value, [height, ranks / experts, experts]);
      const updates = split(weight.value, 0, new Array(experts).fill(1)).map((part, expert) => {
        const [before, a, b] = [reshape(part, shape), select(allA, 0, expert), select(allB, 2, expert)];
        const [left, right] = isTransposed ? [permute(a, [1, 0]), permute(b, [1, 0])] : [b, a];
        return { name: weight.name, before, after: plusProduct(weight.name, before, left, right, scale) };
      });
      return [nameInBase(parameter), updates];
    }),
  );
}

/** An adapter does not say which parameter each wrapper is for. Their order does, or else their shapes. */
function stacksIn(module: string, base: Weights, adapter: Adapter, nameInBase: (name: string) => string): Stack[] {
  const { config, factors: all, origin: file } = adapter;
  const wrappers: Factors[] = [];
  for (let key = module; all.has(key); key += ".base_layer") wrappers.unshift(all.get(key) as Factors);
  const keys = [...all.keys()].filter((key) => wrappedModule(key) === module);
  const tensor = (all.get(keys[0]) as Factors).a.name;
  const place = (name: string): number => ORDER.indexOf(name.slice(module.length + 1));
  const parameters = parametersTargeted(config, module)
    .filter((name) => base.has(nameInBase(name)))
    .sort((a, b) => place(a) - place(b));
  if (parameters.length !== wrappers.length || keys.length !== wrappers.length) {
    const reason = `${module} has ${keys.length} pairs of factors, and target_parameters names ${parameters.length} of its parameters`;
    throw mismatch(file, tensor, reason);
  }
  const isOrdered = parameters.every((name) => place(name) >= 0);
  return parameters.map((parameter, index) => {
    const weight = base.get(nameInBase(parameter)) as TensorEntry;
    const fitting = (isOrdered ? [wrappers[index]] : wrappers)
      .map((factors) => ({ parameter, weight, factors }))
      .filter((stack) => fits(stack, true) || fits(stack, false));
    if (fitting.length === 0) {
      const reason = `no factors fit the experts ${parameter}, which are ${formatShape(weight.value.shape)}`;
      throw mismatch(file, tensor, reason);
    }
    if (fitting.length > 1) {
      const reason = `several pairs of factors fit ${parameter}, and the adapter does not say which is for it`;
      throw new RestitchError("unsupported", reason, { file, tensor, hint: "Use peft itself for this one" });
    }
    assertMergeable(file, [weight, fitting[0].factors.a, fitting[0].factors.b]);
    return fitting[0];
  });
}

function fits({ weight, factors: { a, b } }: Stack, isTransposed: boolean): boolean {
  const [experts, ...shape] = weight.value.shape;
  const product = [b.value.shape[0], a.value.shape[1]];
  return a.value.shape[0] % experts === 0 && sameShape(shape, isTransposed ? product.toReversed() : product);
}

/** Where every expert is square. Before 0.19, peft took all experts to be [in, out]. */
function transposes({ config: { json, file } }: Adapter, modelType: string): boolean {
  const version = String(json.peft_version);
  if (TRANSPOSED.test(modelType) || /^0\.(17\.\d|18\.[01])$/.test(version)) return true;
  if (/^(0\.(19|[2-9]\d)|[1-9]\d*)\./.test(version)) return false;
  const reason = "its experts are square, and peft 0.19 changed which way round their factors are";
  throw new RestitchError("invalid", reason, { file, hint: 'Set "peft_version" there to the release that trained it' });
}
