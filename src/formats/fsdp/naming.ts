// A torch optimizer numbers its parameters and records no names. These infer the names, and check every length.

import { getOrInsert } from "../../collections.ts";
import { type Shape, sameShape, volume } from "../../tensor/box.ts";
import { partitionLength } from "../../tensor/layouts/zero.ts";

/** The model's parameters, each tied one once, in the model's order. */
export type ParameterShapes = ReadonlyMap<string, Shape>;

/** One numbered parameter of the optimizer. */
export interface NumberedState {
  readonly group: number;
  /** That of its moments. A frozen parameter has none. */
  readonly shape?: Shape;
}

/** The parameters of each numbered state, in the order in which they lie in it. */
export type Members = readonly (readonly string[])[];

/** For states that each hold one parameter, in its own shape or, as `isFlat` says, flattened. */
export function nameParameters(
  states: readonly NumberedState[],
  shapes: ParameterShapes,
  isFlat = false,
): Members | undefined {
  const names = [...shapes.keys()];
  const shapeOf = (name: string): Shape => (isFlat ? [volume(shapes.get(name) as Shape)] : (shapes.get(name) as Shape));
  const isOneGroup = states.every(({ group }) => group === states[0].group);
  if (isOneGroup && states.length === names.length) {
    const fits = states.every(({ shape }, index) => !shape || sameShape(shape, shapeOf(names[index])));
    return fits ? names.map((name) => [name]) : undefined;
  }

  // A group keeps the model's order. That settles the names if one group has all the parameters of each shape in use.
  const waiting = new Map<string, { group?: number; positions: number[] }>();
  for (const [position, name] of names.entries())
    getOrInsert(waiting, String(shapeOf(name)), () => ({ positions: [] })).positions.push(position);
  const reached = new Map<number, number>();
  const naming: string[][] = [];
  for (const { group, shape } of states) {
    naming.push([]);
    if (!shape) continue;
    const alike = waiting.get(String(shape));
    const position = alike?.positions.shift();
    if (!alike || position === undefined || (alike.group ?? group) !== group || position < (reached.get(group) ?? 0))
      return undefined;
    alike.group = group;
    reached.set(group, position);
    naming[naming.length - 1].push(names[position]);
  }
  return [...waiting.values()].some(({ group, positions }) => group !== undefined && positions.length > 0)
    ? undefined
    : naming;
}

/** More kinds of block than any model has; each doubles the wrappings to try. */
const MAX_BLOCK_KINDS = 6;

/** For FSDP1's states, which each hold a wrapped unit's parameters end to end, padded to a multiple of `ranks`. */
export function nameUnits(
  states: readonly NumberedState[],
  shapes: ParameterShapes,
  ranks: number,
): Members | undefined {
  const fits = (unit: readonly string[], { shape }: NumberedState): boolean => {
    const count = unit.reduce((sum, name) => sum + volume(shapes.get(name) as Shape), 0);
    return !shape || shape[0] === partitionLength(count, ranks) * ranks;
  };
  const names = [...shapes.keys()];
  // With LoRA, each trained weight is a unit of its own, and all other units are frozen.
  const adapters = names.filter((name) => name.includes(".lora_"));
  const lora = states.map(({ shape }) => (shape ? adapters.splice(0, 1) : []));
  const candidates = [...wrappings(names), ...(adapters.length === 0 ? [lora] : [])];
  const fitting = candidates.filter(
    (units) => units.length === states.length && units.every((unit, index) => fits(unit, states[index])),
  );
  return new Set(fitting.map((units) => JSON.stringify(units))).size === 1 ? fitting[0] : undefined;
}

/** The units if any choice of the numbered blocks, such as `model.layers.N`, was wrapped. The root's unit comes first. */
function* wrappings(names: readonly string[]): Generator<string[][]> {
  const blocks = names.map((name) => /^((?:.*?\.)??)\d+\./.exec(name));
  const kinds = [...new Set(blocks.flatMap((block) => block?.[1] ?? []))].slice(0, MAX_BLOCK_KINDS);
  for (let choice = 0; choice < 2 ** kinds.length; choice++) {
    const wrapped = kinds.filter((_, kind) => choice & (1 << kind));
    const units = new Map<string, string[]>([["", []]]);
    for (const [index, block] of blocks.entries()) {
      const key = block && wrapped.includes(block[1]) ? block[0] : "";
      getOrInsert(units, key, () => []).push(names[index]);
    }
    yield [...units.values()].filter((unit) => unit.length > 0);
  }
}
