// Megatron's `torch_dist` format: DCP, with conventions for keys, objects and the state that all ranks share.

import { entriesOf, itemsOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, entryAt, isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import { readJsonObject } from "../../storage/json.ts";
import type { Place } from "../../storage/place.ts";
import { concat } from "../../tensor/compose.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import { dcp as dcpFormat } from "../dcp/format.ts";
import type { Listing, ReadOptions } from "../reader.ts";
import { readTorchFile } from "../torch/read.ts";
import { Args } from "./args.ts";
import { readBridgeContext } from "./bridge.ts";
import { nameAt, parseObjectName, unstack } from "./dist-keys.ts";
import { COMMON_FILE, COMMON_OBJECT, MANIFEST_FILE, METADATA_FILE } from "./files.ts";
import { holdsExtraState, logicalView, rngName } from "./logical.ts";
import { joinSections, Modules } from "./modules.ts";
import { isExtraState } from "./names.ts";
import { readNemoContext } from "./nemo.ts";
import { isOptimizerKey, readDistOptimizer, type Tensors } from "./read-dist-optimizer.ts";
import { readVerlContext } from "./verl.ts";

/** `others` are folders that hold more of the same step, such as its optimizer. */
export async function readTorchDist(
  folder: Place,
  listing: Listing,
  options: ReadOptions,
  others: readonly Place[] = [],
): Promise<Snapshot> {
  const { sharded_backend: backend } = await readJsonObject(folder.child(METADATA_FILE));
  if (backend !== undefined && backend !== "torch_dist") {
    throw new RestitchError("unsupported", `Megatron's ${backend} backend cannot be read`, {
      hint: "Load it in Megatron, and save it with --ckpt-format torch_dist",
    });
  }
  const dcp = await dcpFormat.folder.read(folder, listing, options);
  if (backend === undefined) return dcp;

  const more = await Promise.all(others.map(async (it) => dcpFormat.folder.read(it, await it.list(), options)));
  const parts = [dcp, ...more];
  const common: PyDict = new Map();
  for (const part of parts) for (const [key, value] of await readCommon(part, options)) common.set(key, value);
  const stored = parts.flatMap(({ entries }) => entries).filter(({ name }) => name !== COMMON_OBJECT);
  const context =
    (await readNemoContext(folder)) ??
    (await readVerlContext(folder)) ??
    (options.raw || common.has("args") ? undefined : await readBridgeContext(folder, listing));
  const sideFiles = new Map([...(context?.modelFiles ?? []), ...dcp.sideFiles]);
  for (const name of [METADATA_FILE, COMMON_FILE, MANIFEST_FILE]) sideFiles.delete(name);
  const base = { format: "megatron", origin: folder.path, ranks: dcp.ranks, sideFiles };
  if (options.raw) return { ...base, entries: [...stored, ...(common.size > 0 ? flatten(common) : [])] };

  const args = common.get("args") || !context ? new Args(common.get("args")) : context.args;
  const model = stored.filter(({ name }) => !isOptimizerKey(name));
  const tensors = new Map(model.filter(isTensorEntry).map(({ name, value }) => [name, value]));
  const weights = toLogical(tensors, args);
  const optimizer = stored.filter(({ name }) => isOptimizerKey(name));
  const saved = common.get("optimizer") ?? common.get("optimizer_states") ?? null;
  // These describe how the optimizer was stored, which the logical view has undone.
  for (const key of ["optimizer_states", "content_metadata"]) common.delete(key);
  const source = { entries: optimizer, saved, args, weights, storedWeights: tensors, toLogical };
  const found = {
    args,
    weights,
    common,
    others: model.filter((entry) => !isTensorEntry(entry)).flatMap(logicalObject),
    readOptimizer: optimizer.length > 0 ? async () => readDistOptimizer(source) : undefined,
  };
  const view = await logicalView(found, folder.path, options.weightsOnly);
  return { ...base, ...view, warnings: [...(context?.warnings ?? []), ...(view.warnings ?? [])] };
}

async function readCommon({ entries, sideFiles, origin }: Snapshot, { check }: ReadOptions): Promise<PyDict> {
  const [file, object] = [sideFiles.get(COMMON_FILE), entries.find(({ name }) => name === COMMON_OBJECT)];
  if (object?.damage) throw object.damage;
  const common = entriesOf(object ? unwrap(object.value) : file && (await readTorchFile(file, { check })));
  if (common) return new Map(common);
  throw new RestitchError("damaged", `${COMMON_FILE} is missing, or holds no dict`, {
    file: origin,
    hint: "The save did not finish, or a copy left the file out",
  });
}

/** Megatron stores each object in a list of one. */
function unwrap(value: PyValue): PyValue {
  const items = itemsOf(value);
  return items?.length === 1 ? items[0] : value;
}

/** NeMo keeps the names of the modules that wrap its model. */
function withoutWrappers(key: string): string {
  return key.replace(/^model\.(?=(module|embedding|decoder|output_layer)\.)/, "").replace(/^(module\.)+/, "");
}

/** Stored tensors under logical names. `model` is needed where they are not the model's own. */
export function toLogical(stored: Tensors, args: Args, model?: Tensors): Map<string, Tensor> {
  const tensors = new Map<string, Tensor>();
  for (const [key, tensor] of stored) {
    // With `singleton_local_shards`, gate and up have a key each.
    const [, stem, half] = /^(.*linear_fc1\.(?:weight|bias))_([wv])$/.exec(key) ?? [];
    const [gate, up] = half ? [stored.get(`${stem}_w`), stored.get(`${stem}_v`)] : [];
    if (gate && up) tensors.set(nameAt(withoutWrappers(stem), []), concat([gate, up], 0));
    else for (const [name, part] of unstack(withoutWrappers(key), tensor)) tensors.set(name, part);
  }
  const spec = args.get("transformer_impl") === "local" ? "local" : "te";
  const joined = joinSections(tensors);
  const modules = new Modules(model ?? joined, args);
  return new Map(Array.from(joined, ([name, tensor]) => [modules.respell(name, spec), tensor]));
}

function logicalObject(entry: Entry): Entry[] {
  const { key, index } = parseObjectName(entry.name) ?? {};
  if (key === undefined || !index) return [entry];
  const renamed = (path: string[]): Entry[] => [{ ...entryAt(path, unwrap(entry.value)), damage: entry.damage }];
  if (key === "rng_state" && index.length === 2) return renamed(rngName({ pp: index[0], tp: index[1] }));
  if (!isExtraState(key)) return [entry];
  return entry.damage || holdsExtraState(unwrap(entry.value)) ? renamed([nameAt(withoutWrappers(key), index)]) : [];
}
