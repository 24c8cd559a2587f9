// The `optim_*` files: each rank's `optimizer.state_dict()`, joined and put under the parameters' names.

import { entriesOf, itemsOf, lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { findAliases } from "../../state/aliases.ts";
import { commonStep, groupOptions } from "../../state/optimizer.ts";
import { repr } from "../../state/repr.ts";
import type { OptimizerState } from "../../state/resumable.ts";
import type { OptimizerSettings } from "../../state/snapshot.ts";
import type { Shape } from "../../tensor/box.ts";
import { concat } from "../../tensor/compose.ts";
import { cutTogether } from "../../tensor/layouts/zero.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { agreedStep } from "../rank-files.ts";
import { type Members, type NumberedState, nameParameters, nameUnits, type ParameterShapes } from "./naming.ts";
import { type Joined, joinShards } from "./shards.ts";

/** What the optimizer keeps under one of its numbers. */
export interface StoredState extends NumberedState {
  readonly key: PyValue;
  /** The parameter's name, in the rare save that has it. */
  readonly name?: string;
  readonly state: ReadonlyMap<string, PyValue>;
  /** Each rank's step. */
  readonly steps: readonly (PyValue | undefined)[];
  /** Of how many ranks' plain slices its moments were joined, as FSDP1's are. */
  readonly slices?: number;
}

function unreadable(reason: string): RestitchError {
  const hint = `${option("weightsOnly")} reads the model alone, and ${option("raw")} shows the state as stored`;
  return new RestitchError("unsupported", reason, { hint });
}

const isMoment = (key: string, value: PyValue | undefined): value is Tensor =>
  key !== "step" && value instanceof Tensor && value.shape.length > 0;

/** Joins the ranks' state. `weights` show which ranks hold one replica. */
export function joinSlots(files: readonly PyValue[], weights: ReadonlyMap<string, Joined>): StoredState[] {
  const sharded = [...weights.values()].filter(({ isSharded }) => isSharded);
  const holders = sharded.length === 0 ? [0] : sharded.every((it) => it.holders) ? sharded[0].holders : undefined;
  const groups = itemsOf(lookup(files[0], "param_groups"));
  if (!groups) throw unreadable("its optimizer files are not a torch optimizer's state dict");
  const states = files.map((file) => entriesOf(lookup(file, "state")));

  return groups.flatMap((options, group) =>
    (itemsOf(lookup(options, "params")) ?? []).map((key, index): StoredState => {
      const ofRanks = states.map((state) => entriesOf(state?.get(key)));
      const state = new Map<string, PyValue>();
      let slices: number | undefined;
      for (const field of new Set(ofRanks.flatMap((stored) => [...(stored?.keys() ?? [])]))) {
        if (typeof field !== "string")
          throw unreadable(`optim.state.${repr(key)} has the key ${repr(field)}, not a name`);
        const values = ofRanks.map((stored) => stored?.get(field));
        const first = values.find((value) => value !== undefined) as PyValue;
        const isSlice = isMoment(field, first) && first.shape.length === 1;
        if (isSlice) slices = holders?.length;
        const join = (): PyValue => (isSlice ? joinSlices(values, holders) : (joinShards(values)?.tensor ?? first));
        state.set(field, errorsAbout({ tensor: `optim.state.${key}.${field}` }, join));
      }
      const name = typeof key === "string" ? key : lookup(options, "param_names", index);
      const shape = ([...state].find(([field, value]) => isMoment(field, value))?.[1] as Tensor | undefined)?.shape;
      const steps = ofRanks.map((stored) => stored?.get("step"));
      return { key, group, name: typeof name === "string" ? name : undefined, state, steps, shape, slices };
    }),
  );
}

function joinSlices(ofRanks: readonly (PyValue | undefined)[], holders: readonly number[] | undefined): Tensor {
  // With `use_orig_params`, a rank has no state for a parameter of which it holds nothing.
  const parts = holders?.map((rank) => ofRanks[rank]).filter((part) => part instanceof Tensor);
  if (parts?.length) return concat(parts, 0);
  const reason = "it is a flat slice of a layout that the weights do not show, as with FSDP1 over tensor parallelism";
  throw unreadable(reason);
}

export async function nameOptimizer(
  files: readonly PyValue[],
  weights: ReadonlyMap<string, Joined>,
): Promise<{ states: OptimizerState; settings: OptimizerSettings }> {
  const slots = joinSlots(files, weights);
  const naming = await inferNames(slots, weights);
  const states = new Map<string, Map<string, PyValue>>();
  for (const [index, slot] of slots.entries()) {
    if (slot.state.size === 0) continue;
    const step = await agreedStep(slot.steps);
    const names = naming[index];
    const shapes = names.map((name) => weights.get(name)?.tensor.shape as Shape);
    for (const name of names) states.set(name, new Map());
    for (const [field, value] of slot.state) {
      // The slices are joined already, so their padding makes the one length a multiple of their number.
      const parts = isMoment(field, value) && slot.slices ? cutTogether(slot.slices)([value], shapes) : undefined;
      for (const [at, name] of names.entries())
        states.get(name)?.set(field, parts?.[at] ?? (field === "step" ? (step ?? value) : value));
    }
  }
  const groups = (itemsOf(lookup(files[0], "param_groups")) ?? []).map((options, group) => ({
    parameters: naming.filter((_, index) => slots[index].group === group).flat(),
    options: groupOptions(entriesOf(options) ?? new Map()),
  }));
  const step = await commonStep([...states.values()].map((state) => state.get("step") ?? null));
  return { states, settings: { step, groups } };
}

async function inferNames(slots: readonly StoredState[], weights: ReadonlyMap<string, Joined>): Promise<Members> {
  if (slots.every(({ state }) => state.size === 0)) return slots.map(() => []);
  const given = slots.map(({ name }) => name?.replaceAll("_fsdp_wrapped_module.", ""));
  if (given.every((name) => name !== undefined && weights.has(name))) return given.map((name) => [name as string]);

  const isSharded = [...weights.values()].some((weight) => weight.isSharded);
  const candidates = new Map(
    [...weights].filter(([, it]) => it.isSharded === isSharded).map(([name, it]) => [name, it.tensor]),
  );
  const aliases = await findAliases(candidates, candidates);
  const slices = slots.find((slot) => slot.slices)?.slices ?? 1;
  const isFlat = slots.every(({ shape, slices }) => !shape || slices);
  // Two matrices can be equal and not tied, so the lengths have the last word.
  for (const skipped of [aliases, new Map()]) {
    const shapes: ParameterShapes = new Map(
      [...candidates].filter(([name]) => !skipped.has(name)).map(([name, it]) => [name, it.shape]),
    );
    const naming = (isFlat ? nameUnits(slots, shapes, slices) : undefined) ?? nameParameters(slots, shapes, isFlat);
    if (naming && slots.every(({ state }, index) => state.size === 0 || naming[index].length > 0)) return naming;
  }
  const reason = `the optimizer's ${slots.length} numbered states cannot be matched with certainty to the model's ${candidates.size - aliases.size} parameters`;
  throw unreadable(reason);
}
