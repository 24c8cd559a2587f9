// A Universal Checkpoint that every ZeRO stage loads, on any number of ranks.

import { dict, entriesOf, lookup, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { copiedFile, type OutputFile, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { withModelCode } from "../../models/model-files.ts";
import { option } from "../../option-names.ts";
import { findAliases } from "../../state/aliases.ts";
import { type Parameter, parametersOf, readOptimizerSettings } from "../../state/optimizer.ts";
import type { Report } from "../../state/report.ts";
import { scalarTensor } from "../../state/scalars.ts";
import type { OptimizerSettings, Snapshot } from "../../state/snapshot.ts";
import { nest } from "../../state/tree.ts";
import { formatShape, sameShape } from "../../tensor/box.ts";
import { cast, Tensor } from "../../tensor/tensor.ts";
import { torchSize } from "../torch/tensors.ts";
import { torchArchive } from "../torch/write.ts";
import type { Writer } from "../writer.ts";
import {
  LATEST_UNIVERSAL,
  MODEL_FILE,
  stage3ModelFile,
  UNIVERSAL_FOLDER,
  UNIVERSAL_MASTER,
  UNIVERSAL_OPTIMIZER_FILE,
} from "./files.ts";
import { loaderLimits } from "./limits.ts";

/** The loader refuses a file with no version. This is the one that the interop tests resume with. */
const DS_VERSION = "0.19.6";

type Named<T> = ReadonlyMap<string, T>;

export const writeDeepSpeed: Writer = async (snapshot, { report, reading }) => {
  const parameters = parametersOf(snapshot);
  const trained = new Map([...parameters].filter(([, { state }]) => state.size > 0));
  const { step, groups } = checked(await readOptimizerSettings(snapshot, reading), trained);
  const [masters, untrained] = [new Map<string, Tensor>(), new Map<string, Tensor>()];
  for (const [name, { weight, rounded = weight }] of parameters)
    (trained.has(name) ? masters : untrained).set(name, rounded.value);
  const aliases = await findAliases(untrained, masters, reading);
  for (const [alias, owner] of aliases) {
    report.omit((parameters.get(alias) as Parameter).weight, `tied to ${owner}, which is stored once`);
    untrained.delete(alias);
  }

  const members = groups.map((group) =>
    group.parameters.flatMap((name) => (masters.has(name) ? [[name, masters.get(name) as Tensor] as const] : [])),
  );
  const client = clientState(snapshot, step);
  const shapes = members.map((group) => new Map(group.map(([name, { shape }]) => [name, torchSize(shape)])));
  const modelStates = (module: Named<Tensor>): PyDict =>
    new Map([...client, ...dict({ module: new Map(module), param_shapes: shapes, shared_params: aliases })]);
  const counts = members.map((group) => group.reduce((sum, [, { count }]) => sum + count, 0));
  const hasScheduler = client.get("lr_scheduler") !== null;
  for (const limit of loaderLimits({ groups, counts, untrained: [...untrained.keys()], hasScheduler }))
    report.warn(limit);

  for (const { rounded } of trained.values()) if (rounded) report.omit(rounded, "its float32 master is the weight");
  const tag = `global_step${numberOf(client.get("global_steps")) ?? step}_universal`;
  const files = [
    ...[...trained].flatMap(([name, parameter]) => parameterFiles(name, parameter, step)),
    savedFile(`${UNIVERSAL_FOLDER}/${UNIVERSAL_OPTIMIZER_FILE}`, optimizerHeader(snapshot, { step, groups }, report)),
    // Stage 3 looks only for the first of these, and stages 1 and 2 only for the second.
    savedFile(stage3ModelFile(0), modelStates(new Map())),
    savedFile(MODEL_FILE, modelStates(untrained)),
  ];
  const sideFiles = await withModelCode(snapshot.sideFiles, report);
  const copies = Array.from(sideFiles, ([name, bytes]) => copiedFile(name, bytes));
  // transformers' Trainer resumes from a folder that holds its own files beside the tag.
  if (snapshot.sideFiles.has("trainer_state.json")) {
    const inTag = files.map((file) => ({ ...file, name: `${tag}/${file.name}` }));
    return { kind: "folder", files: [...copies, ...inTag, textFile(LATEST_UNIVERSAL, tag)] };
  }
  return { kind: "run", step: tag, files: [...copies, ...files], tracker: { name: LATEST_UNIVERSAL, text: tag } };
};

function checked(settings: OptimizerSettings | undefined, trained: Named<Parameter>): Required<OptimizerSettings> {
  if (trained.size === 0) {
    throw new RestitchError("invalid", "it has no optimizer state by parameter, which a Universal Checkpoint needs", {
      hint: `To start from weights alone, convert with ${option("to", "hf")} and load them before deepspeed.initialize`,
    });
  }
  if (!settings?.groups.length)
    throw new RestitchError("invalid", "it has no param_groups, which DeepSpeed needs to resume");
  const { step, groups } = settings;
  if (step === undefined)
    throw new RestitchError("unsupported", "its parameters do not share one step count, as they must in DeepSpeed");
  return { step, groups };
}

function savedFile(name: string, value: PyValue, label = name): OutputFile {
  return { name, segments: torchArchive(value, () => label) };
}

function parameterFiles(name: string, { weight, state }: Parameter, step: number): OutputFile[] {
  const { shape } = weight.value;
  const files = new Map([[UNIVERSAL_MASTER, weight], ...state, ["step", state.get("step")]]);
  return Array.from(files, ([key, entry]) => {
    const file = `${UNIVERSAL_FOLDER}/${name}/${key}.pt`;
    const value = entry?.value;
    if (key === "step") return savedFile(file, value instanceof Tensor ? cast(value, "float32") : scalarTensor(step));
    if (value instanceof Tensor && sameShape(value.shape, shape))
      return savedFile(file, dict({ param: cast(value, "float32") }), entry?.name);
    const reason = `DeepSpeed can only load state of its parameter's shape, ${formatShape(shape)}`;
    throw new RestitchError("unsupported", reason, { tensor: entry?.name });
  });
}

/** Stage 3 reads the groups under `optimizer_state_dict`, and the others those at the top. */
function optimizerHeader({ entries }: Snapshot, { step, groups }: Required<OptimizerSettings>, report: Report): PyDict {
  const [scaler] = report.keep(
    entries.filter(({ role, name }) => role?.kind === "optimizer" && !role.state && !name.includes("param_groups.")),
    ({ name }) => name !== "optimizer.loss_scaler" && "DeepSpeed has no place for it",
  );
  const paramGroups = groups.map(({ options }, index): PyDict => new Map([...options, ["params", [index]]]));
  const state = new Map([[0, dict({ step: scalarTensor(step) })]]);
  return dict({
    ds_version: DS_VERSION,
    param_groups: paramGroups,
    optimizer_state_dict: dict({ state, param_groups: paramGroups }),
    ...(scaler ? { loss_scaler: scaler.value, dynamic_loss_scale: true } : {}),
  });
}

/** All that is neither model nor optimizer, which `load_checkpoint` hands back, with the counters that it requires. */
function clientState({ entries, ranks = 1 }: Snapshot, step: number): PyDict {
  const others = entries.filter(({ role }) => role?.kind === "other");
  const stored = entriesOf(nest(others)) ?? new Map();
  const defaults = dict({
    global_steps: step,
    skipped_steps: 0,
    dp_world_size: ranks,
    lr_scheduler: lookup(stored, "extra_state", "lr_scheduler") ?? null,
  });
  return new Map([...defaults, ...stored, ["mp_world_size", 1]]);
}
