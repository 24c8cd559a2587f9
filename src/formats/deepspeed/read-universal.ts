// A Universal Checkpoint's `zero` folder, which has a folder of global tensors for each trained parameter.

import { mapConcurrently } from "../../concurrency.ts";
import { lookup, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { readScalars } from "../../state/scalars.ts";
import { formatShape, type Shape, volume } from "../../tensor/box.ts";
import { reshape } from "../../tensor/compose.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { readSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { UNIVERSAL_FOLDER, UNIVERSAL_MASTER, UNIVERSAL_OPTIMIZER_FILE } from "./files.ts";
import type { Trained } from "./groups.ts";
import type { ModelStates } from "./model-states.ts";

export async function readUniversal({ folder, options }: ListedFolder, model: ModelStates): Promise<Trained> {
  const place = folder.child(UNIVERSAL_FOLDER);
  const zero = { folder: place, listing: await place.list(), options };
  const header = options.weightsOnly ? undefined : await readSaved(zero, UNIVERSAL_OPTIMIZER_FILE);
  const shapes = new Map(model.flatGroups.flatMap((group) => [...group]));
  const folders = [...zero.listing].filter(([, { kind }]) => kind === "folder").map(([name]) => name);
  const names = [...new Set([...shapes.keys(), ...folders])];
  const parameters = await mapConcurrently(names, (name) => readParameter(zero, name, shapes.get(name)));

  // A conversion from stage 3 has one step for all.
  const sharedStep = lookup(header, "optimizer_state_dict", "state", 0, "step");
  const steps = await readScalars(
    parameters.map((files) => files.get("step") ?? sharedStep),
    "step",
  );
  const moments = ["exp_avg", "exp_avg_sq"].filter((moment) => parameters.some((files) => files.has(moment)));
  const masters = new Map<string, Tensor>();
  const states = new Map<string, Map<string, PyValue>>();
  for (const [index, files] of parameters.entries()) {
    const [name, step] = [names[index], steps[index]];
    masters.set(name, files.get(UNIVERSAL_MASTER) as Tensor);
    files.delete(UNIVERSAL_MASTER);
    const missing = moments.find((moment) => !files.has(moment));
    if (missing) throw new RestitchError("damaged", `it has no ${missing}.pt`, { file: place.child(name).path });
    if (files.size > 0) states.set(name, step === undefined ? files : files.set("step", step));
  }
  const paramGroups = lookup(header, "param_groups") ?? lookup(header, "optimizer_state_dict", "param_groups");
  return { masters, states, paramGroups, header, ranks: model.ranks };
}

/** The content of each file, by its stem. Conversions from stage 3 store tensors bare and flat. */
async function readParameter(
  zero: ListedFolder,
  name: string,
  shape: Shape | undefined,
): Promise<Map<string, PyValue>> {
  const folder = zero.folder.child(name);
  const source = { ...zero, folder, listing: await folder.list() };
  const stems = [...source.listing.keys()].flatMap((file) => /^(\w+)\.pt$/.exec(file)?.[1] ?? []);
  const files = new Map<string, PyValue>();
  for (const stem of new Set([UNIVERSAL_MASTER, ...(zero.options.weightsOnly ? [] : stems)])) {
    const saved = await readSaved(source, `${stem}.pt`);
    const value = lookup(saved, "param") ?? saved;
    if (stem === "step") {
      files.set(stem, value);
      continue;
    }
    if (!(value instanceof Tensor) || (shape && volume(shape) !== value.count)) {
      const reason = `it should hold a tensor${shape ? ` of shape ${formatShape(shape)}` : ""}, and does not`;
      throw new RestitchError("damaged", reason, { file: folder.child(`${stem}.pt`).path });
    }
    files.set(stem, shape ? reshape(value, shape) : value);
  }
  return files;
}
