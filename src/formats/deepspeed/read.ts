// One tag folder, native or Universal, under the names that torch gives a model and its optimizer.

import { entriesOf, lookup, type PyDict } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { type Entry, entryAt, type Path } from "../../state/entry.ts";
import { commonStep } from "../../state/optimizer.ts";
import { optimizerEntries, weightEntry } from "../../state/resumable.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import { readSaved } from "../rank-files.ts";
import type { ListedFolder } from "../reader.ts";
import { MODEL_FILE, OPTIMIZER_FILE, STATES_FILE, stage3ModelFile, UNIVERSAL_FOLDER } from "./files.ts";
import { namedGroups, type Trained } from "./groups.ts";
import { masterChecks } from "./masters.ts";
import { LAYOUT_KEYS, type ModelStates, readModelStates, readWeights, unsupported } from "./model-states.ts";
import { readUniversal } from "./read-universal.ts";
import { joinPartitions, readPartitions } from "./read-zero.ts";

/** Files that show a layout in which a rank holds only some of the model. The first match decides. */
const UNSUPPORTED: readonly [RegExp, string][] = [
  [/^(layer_\d+_expert_|expp_rank_)/, "expert parallelism"],
  [/^layer_\d+-/, "pipeline parallelism"],
  [/mp_rank_(?!00_)\d+_/, "tensor parallelism"],
  [/^offloaded_tensors$/, "NVMe offload"],
];

export async function readDeepSpeed(source: ListedFolder): Promise<Snapshot> {
  const { folder, listing, options } = source;
  const isUniversal = listing.get(UNIVERSAL_FOLDER)?.kind === "folder";
  const format = isUniversal ? "deepspeed-universal" : "deepspeed";
  const common = { format, origin: folder.path, sideFiles: new Map() };
  if (options.raw) return { ...common, entries: await storedEntries(source), evidence: { storesPlaceholders: true } };
  for (const [pattern, feature] of UNSUPPORTED) {
    const name = [...listing.keys()].find((each) => pattern.test(each));
    if (name) throw unsupported(feature, `it has ${name}`);
  }

  const warnings: string[] = [];
  const model = await readModelStates(source);
  if (!model) {
    // This names the missing ranks, if there are any.
    await readPartitions(source, 1, warnings);
    const reason = `rank 0's model states are missing: there is no ${MODEL_FILE} or ${stage3ModelFile(0)}`;
    throw new RestitchError("damaged", reason);
  }
  // The file that `convert` writes for stage 3 has an empty `module`, and leaves buffers and frozen weights to the other.
  if (isUniversal && model.isPartitioned && entriesOf(model.saved.get("module"))?.size === 0)
    throw new RestitchError("damaged", "the file is missing", { file: folder.child(MODEL_FILE).path });
  const trained = isUniversal ? await readUniversal(source, model) : await readNative(source, model, warnings);
  const { weights, unsaved } = await readWeights(source, model, trained);
  if (unsaved.length > 0)
    warnings.push(
      `DeepSpeed saved no values for ${unsaved.length} parameters that no optimizer held, such as ${unsaved[0]}`,
    );
  const steps = [...trained.states.values()].map((state) => state.get("step") ?? null);
  const optimizer = { step: await commonStep(steps), groups: namedGroups(trained, model) };
  if (trained.states.size > 0 && optimizer.groups.length === 0)
    warnings.push("it records no learning rate or other options, as is usual with elastic_checkpoint");
  const entries = [
    ...Array.from(weights, ([name, value]) => weightEntry(name, value)),
    ...optimizerEntries(trained.states, optimizer),
    ...lossScaler(trained),
    ...clientEntries(model.saved),
  ];
  return {
    ...common,
    entries,
    optimizer: optimizer.groups.length > 0 ? optimizer : undefined,
    checks: masterChecks(model, trained.masters, folder.path),
    ranks: trained.ranks,
    unsavedWeights: unsaved,
    warnings,
  };
}

async function readNative(source: ListedFolder, model: ModelStates, warnings: string[]): Promise<Trained> {
  const hasPartitions = [...source.listing.keys()].some((name) => OPTIMIZER_FILE.test(name));
  const isZero = model.flatGroups.length > 0;
  // Without ZeRO, and in stages 1 and 2, `module` holds unsharded weights.
  if (!hasPartitions && !model.isPartitioned && (!isZero || source.options.weightsOnly)) {
    if (isZero) warnings.push("the optimizer files are missing, so the weights are the model's own, not their masters");
    return { masters: new Map(), states: new Map(), ranks: model.ranks };
  }
  return joinPartitions(await readPartitions(source, model.ranks, warnings), model.flatGroups);
}

/** Only a float16 run's scaler changes as it trains. */
function lossScaler({ header }: Trained): Entry[] {
  const scaler = lookup(header, "dynamic_loss_scale") === true && lookup(header, "loss_scaler");
  return scaler ? [entryAt(["optimizer", "loss_scaler"], scaler, { kind: "optimizer" })] : [];
}

/** Counters, the scheduler, the config and the job's own `client_state`. Without ZeRO, the optimizer too. */
function clientEntries(saved: PyDict): Entry[] {
  const kept = [...saved].filter(
    ([key, value]) => !LAYOUT_KEYS.includes(String(key)) && (key !== "optimizer" || value !== null),
  );
  return flatten(new Map(kept)).map((entry) => ({
    ...entry,
    role: { kind: entry.path[0] === "optimizer" ? "optimizer" : "other" },
  }));
}

/** The content of each file, under the file's path. */
async function storedEntries(source: ListedFolder, prefix: Path = []): Promise<Entry[]> {
  const entries: Entry[][] = [];
  for (const [name, { kind }] of source.listing) {
    if (kind === "folder" && (prefix.length > 0 || name === UNIVERSAL_FOLDER)) {
      const folder = source.folder.child(name);
      entries.push(await storedEntries({ ...source, folder, listing: await folder.list() }, [...prefix, name]));
    } else if (prefix.length > 0 ? name.endsWith(".pt") : STATES_FILE.test(name)) {
      entries.push(flatten(await readSaved(source, name), [...prefix, name.slice(0, -".pt".length)]));
    }
  }
  return entries.flat();
}
