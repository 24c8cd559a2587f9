// What the ranks want between them, and what a checkpoint has of it.
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { Resources } from "../../engine/budget.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { collect, Problems, packHoldings } from "../holdings.ts";
import { agreeOnRoot } from "../root.ts";
import { isEmptyContainer, type Leaves } from "../state/leaves.ts";
import { match, type Wanted, type WantedKind } from "./match.ts";
import { proveValues } from "./prove.ts";
import type { View } from "./sources.ts";

/** What the first rank that has a view of the checkpoint tells the others. */
export interface Outline {
  readonly rank: number;
  readonly iteration: Iteration | undefined;
  readonly origin: string;
  readonly warnings: readonly string[];
}

export interface Agreement {
  readonly missing: string[];
  readonly unused: string[];
  readonly warnings: string[];
  readonly wanted: Wanted;
  readonly view: View | undefined;
}

export async function outlineOf(group: ProcessGroup, snapshot: Snapshot | undefined): Promise<Outline> {
  const { iteration, origin = "", warnings = [] } = snapshot ?? {};
  const own = snapshot && { rank: group.rank, iteration, origin, warnings };
  return agreeOnRoot(group, "opening the checkpoint", own, (all) => all.find(Boolean) as Outline);
}

export function wantedValues(values: Leaves["values"]): [string, WantedKind][] {
  return values.map(({ name, value }) => [name, isEmptyContainer(value) ? "optional" : "value"]);
}

/** Matches all ranks' names at once, so that every rank gets one verdict. */
export async function matchAll(
  group: ProcessGroup,
  snapshot: Snapshot | undefined,
  reporter: number,
  { tensors, values }: Pick<Leaves, "tensors" | "values">,
  options: { strict?: boolean; cast?: boolean } & Resources,
): Promise<Agreement> {
  const own = {
    tensors: packHoldings(tensors.map(({ name, dtype, shape }) => ({ name, dtype, shape, boxes: [] }))),
    values: wantedValues(values),
  };
  const wanted = await agreeOnRoot(group, "comparing the ranks' states", own, (all): Wanted => {
    const problems = new Problems();
    const types = collect(
      all.map((rank) => rank.tensors),
      problems,
    );
    const plain = new Map(all.flatMap((rank) => rank.values));
    for (const name of plain.keys()) if (types.has(name)) problems.add(name, "it is a tensor on only some ranks");
    problems.throwIfAny();
    // An object that is empty on one rank and not on another only shows that the first holds none of it.
    const names = [...types.keys(), ...plain.keys()];
    for (const [outer, kind] of plain) {
      if (kind === "optional" && names.some((name) => name.startsWith(`${outer}.`))) plain.delete(outer);
    }
    const kinds = Array.from(types, ([name, { dtype, shape }]) => [name, { dtype, shape }] as const);
    return new Map<string, WantedKind>([...kinds, ...plain]);
  });
  const matched = await group.collectively("matching the state", () => snapshot && match(wanted, snapshot, options));
  const verdict = await group.broadcast(
    matched && { missing: matched.missing, unused: matched.unused.map(({ name }) => name) },
    reporter,
  );
  const warnings = await proveValues(group, matched?.checks ?? [], options);
  return { ...verdict, warnings, wanted, view: snapshot && matched && { snapshot, ...matched } };
}
