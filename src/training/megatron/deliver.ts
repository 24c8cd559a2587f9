// Plans the filling of the state that ranks own, from the stored state that some of them can read.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { Problems } from "../holdings.ts";
import { Move, type MoveOptions } from "../reshard/move.ts";
import { agreeOnRoot } from "../root.ts";
import { type TensorLeaf, tensorLeaf } from "../state/leaves.ts";
import { shard } from "../state/shard.ts";
import type { NamedState } from "./naming.ts";
import { keyOf, type MegatronParameter, type OwnedState, type StateTypes } from "./parameters.ts";

export interface StateSides {
  readonly found: readonly NamedState[];
  readonly owned: readonly (OwnedState & { readonly types: StateTypes })[];
  /** Tells a parameter from those of the same name on other model-parallel ranks. */
  placeOf(parameter: MegatronParameter): string;
}

export async function planDelivery(
  group: ProcessGroup,
  { found, owned, placeOf }: StateSides,
  options: MoveOptions & { strict?: boolean },
): Promise<{ move: Move; missing: string[]; unused: string[] }> {
  const nameOf = (parameter: MegatronParameter, state: string): string =>
    `optimizer.state.${keyOf(parameter)}.${state}${placeOf(parameter)}`;
  const sources = new Map(
    found.flatMap(({ parameter, states }) =>
      Array.from(states, ([state, tensor]) => [nameOf(parameter, state), tensor] as const),
    ),
  );
  const leaves = owned.flatMap(({ parameter, start, length, state: arrays, types }) =>
    Object.entries(arrays).map(([state, data]): TensorLeaf => {
      const layout = { shape: parameter.shape, dtype: types[state], range: [start, start + length] } as const;
      return tensorLeaf(shard(data, layout), [nameOf(parameter, state)]);
    }),
  );
  const own = { stored: [...sources.keys()], wanted: leaves.map(({ name }) => name) };
  const verdict = await agreeOnRoot(group, "matching the optimizer state", own, (all) => {
    const [stored, wanted] = [new Set(all.flatMap((it) => it.stored)), new Set(all.flatMap((it) => it.wanted))];
    const missing = [...wanted].filter((name) => !stored.has(name));
    const problems = new Problems();
    for (const name of (options.strict ?? true) ? missing : []) problems.addMissing(name);
    problems.throwIfAny(options.origin);
    return { missing, unused: [...stored].filter((name) => !wanted.has(name)) };
  });
  const absent = new Set(verdict.missing);
  const targets = leaves.filter(({ name }) => !absent.has(name));
  return { ...verdict, move: await Move.agree(group, { sources, targets }, options) };
}
