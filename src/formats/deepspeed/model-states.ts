// The `*_model_states.pt` files: the names and shapes of parameters, all that is not trained, and the job's counters.

import { entriesOf, itemsOf, lookup, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { AliasMap } from "../../state/aliases.ts";
import { underlying } from "../../storage/overlay.ts";
import { isShape, type Shape, sameShape } from "../../tensor/box.ts";
import { cutApart } from "../../tensor/layouts/zero.ts";
import { firstPiece, Tensor } from "../../tensor/tensor.ts";
import { rankFileNames, readAllSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";
import { MODEL_FILE, STAGE3_MODEL_FILE, stage3ModelFile } from "./files.ts";

export type FlatGroup = ReadonlyMap<string, Shape>;

export interface ModelStates {
  /** Rank 0's file. */
  readonly saved: PyDict;
  /** Stage 3 has a file for each rank, and no parameter's values in `module`. */
  readonly isPartitioned: boolean;
  /** The data-parallel size. */
  readonly ranks: number;
  /** The trained parameters of each flat group, in the order in which they lie there. */
  readonly flatGroups: readonly FlatGroup[];
}

/** The keys that only describe where weights lie. */
export const LAYOUT_KEYS = [
  "module",
  "buffer_names",
  "param_shapes",
  "shared_params",
  "frozen_param_shapes",
  "frozen_param_fragments",
];

export function unsupported(feature: string, evidence: string): RestitchError {
  return new RestitchError("unsupported", `it was saved with ${feature} (${evidence}), which cannot be read`, {
    hint: "Only ZeRO's data parallelism is read: export the weights from the job itself",
  });
}

export async function readModelStates(source: ListedFolder): Promise<ModelStates | undefined> {
  const isPartitioned = !source.listing.has(MODEL_FILE);
  const name = isPartitioned ? [...source.listing.keys()].find((it) => STAGE3_MODEL_FILE.test(it)) : MODEL_FILE;
  if (name === undefined) return undefined;
  const saved = await readCopies(source, name);

  const modelRanks = numberOf(saved.get("mp_world_size")) ?? 1;
  if (modelRanks > 1) throw unsupported("tensor parallelism", `mp_world_size is ${modelRanks}`);
  if (saved.get("module") === null) throw unsupported("pipeline parallelism", "`module` is None");
  for (const [key, value] of saved) {
    if (/^num_experts$|autoep_layers$/.test(String(key)) && itemsOf(value)?.length)
      throw unsupported("expert parallelism", `it records ${key}`);
  }
  const ranks = numberOf(saved.get("dp_world_size")) ?? 1;
  // Only rank 0 records ties.
  if (isPartitioned && name !== stage3ModelFile(0)) rankFileNames(source, ranks, stage3ModelFile);
  return { saved, isPartitioned, ranks, flatGroups: (itemsOf(saved.get("param_shapes")) ?? []).map(shapesOf) };
}

/** With `use_node_local_storage` each node has a copy. Only rank 0's records ties, and buffers may differ. */
async function readCopies({ folder, options }: ListedFolder, name: string): Promise<PyDict> {
  const copies: { path: string; saved: PyDict }[] = [];
  for (const file of underlying(folder.child(name))) {
    if (!(await file.stat())) continue;
    const saved = entriesOf(await readTorchFile(await file.open(), { check: options.check }));
    if (!saved?.has("module")) throw new RestitchError("damaged", "it has no `module`", { file: file.path });
    copies.push({ path: file.path, saved });
  }
  const other = copies.find(({ saved }, index) => index > 0 && fingerprint(saved) !== fingerprint(copies[0].saved));
  if (other) {
    const reason = `its step or its parameters differ from those of ${copies[0].path}`;
    throw new RestitchError("invalid", reason, { file: other.path, hint: "The folders may be from different saves" });
  }
  return (copies.find(({ saved }) => entriesOf(saved.get("shared_params"))?.size) ?? copies[0]).saved;
}

/** The step, and the recorded checksum of each parameter's storage. */
function fingerprint(saved: PyDict): string {
  const buffers = new Set(itemsOf(saved.get("buffer_names")));
  const checksums = [...(entriesOf(saved.get("module")) ?? [])].map(([name, value]) => {
    const source = value instanceof Tensor && !buffers.has(name) ? firstPiece(value)?.source : undefined;
    return source?.kind === "stored" ? source.crc : undefined;
  });
  return [numberOf(saved.get("global_steps")), ...checksums].join();
}

function shapesOf(value: PyValue | undefined): FlatGroup {
  return new Map(
    Array.from(entriesOf(value) ?? [], ([name, size]) => {
      const shape: unknown = itemsOf(size);
      if (!isShape(shape)) throw new RestitchError("damaged", "its shape is malformed", { tensor: String(name) });
      return [String(name), shape];
    }),
  );
}

/** Stage 3 cuts frozen parameters as it does the others, but keeps the parts in each rank's model states. */
async function readFrozen(
  source: ListedFolder,
  { saved, isPartitioned }: ModelStates,
  ranks: number,
): Promise<Map<string, Tensor>> {
  const shapes = shapesOf(saved.get("frozen_param_shapes"));
  if (shapes.size === 0) return new Map();
  const others = isPartitioned
    ? await readAllSaved(source, rankFileNames(source, ranks, stage3ModelFile).slice(1))
    : [];
  const join = (name: string, shape: Shape): Tensor => {
    const parts = [saved, ...others].map((file) => lookup(file, "frozen_param_fragments", name));
    if (!parts.every((part) => part instanceof Tensor))
      throw new RestitchError("damaged", "a rank lacks its part of this frozen parameter", { tensor: name });
    if (!isPartitioned && sameShape(parts[0].shape, shape)) return parts[0];
    return errorsAbout({ tensor: name }, () => cutApart(parts, [shape])[0]);
  };
  return new Map(Array.from(shapes, ([name, shape]) => [name, join(name, shape)]));
}

/** The model's complete state dict, in its order: masters, frozen parameters, buffers, and every name of a tied weight. */
export async function readWeights(
  source: ListedFolder,
  states: ModelStates,
  { masters, ranks }: { masters: ReadonlyMap<string, Tensor>; ranks: number },
): Promise<{ weights: Map<string, PyValue>; unsaved: string[] }> {
  const module = new Map(Array.from(entriesOf(states.saved.get("module")) ?? [], ([key, it]) => [String(key), it]));
  const parameters = new Map([...(await readFrozen(source, states, ranks)), ...masters]);
  const owners = ownersOf(states, module, parameters);
  const buffers = new Set(itemsOf(states.saved.get("buffer_names")));
  const weights = new Map<string, PyValue>();
  const unsaved: string[] = [];
  for (const name of new Set([...module.keys(), ...parameters.keys(), ...owners.keys()])) {
    const owner = owners.get(name) ?? name;
    const parameter = parameters.get(name) ?? parameters.get(owner);
    const stored = module.get(owner) ?? module.get(name);
    const isPlaceholder =
      states.isPartitioned &&
      stored instanceof Tensor &&
      stored.count <= 1 &&
      !buffers.has(name) &&
      !name.endsWith("_extra_state");
    if (parameter) weights.set(name, parameter);
    else if (isPlaceholder) unsaved.push(name);
    else if (stored !== undefined) weights.set(name, stored);
  }
  return { weights, unsaved };
}

/** The owner of each alias. Old saves and other nodes' copies lack `shared_params`, but show ties by a shared storage. */
function ownersOf(
  { saved }: ModelStates,
  module: ReadonlyMap<string, PyValue>,
  parameters: ReadonlyMap<string, Tensor>,
): Map<string, string> {
  const recorded = saved.get("shared_params");
  const pairs = entriesOf(recorded) ?? itemsOf(recorded)?.map((pair) => itemsOf(pair) ?? []);
  const owners = new Map<string, string>();
  for (const [alias, owner] of pairs ?? []) owners.set(String(alias), String(owner));
  const stored = [...module].filter((it): it is [string, Tensor] => it[1] instanceof Tensor && it[1].count > 1);
  const byElements = new AliasMap<string>();
  for (const [name, tensor] of stored) if (parameters.has(name)) byElements.add(tensor, name);
  for (const [alias, tensor] of stored) {
    const owner = parameters.has(alias) || owners.has(alias) ? undefined : byElements.get(tensor);
    if (owner !== undefined) owners.set(alias, owner);
  }
  return owners;
}
