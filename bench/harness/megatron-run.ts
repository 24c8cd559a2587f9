// Megatron checkpoints of noise, as inputs.
import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { dict, float, type PyValue, tuple } from "../../src/encodings/pickle/values.ts";
import { execute } from "../../src/engine/execute.ts";
import { isSlot, type PlannedFile, planFiles, textFile } from "../../src/engine/plan.ts";
import { isTrained } from "../../src/formats/megatron/descriptions.ts";
import type { FormatOptions, Writer } from "../../src/formats/writer.ts";
import { entryAt } from "../../src/state/entry.ts";
import { Report } from "../../src/state/report.ts";
import type { Snapshot } from "../../src/state/snapshot.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { localStorage } from "../../src/storage/local.ts";
import type { Shape } from "../../src/tensor/box.ts";
import { cast, tensorOver } from "../../src/tensor/tensor.ts";
import { CLI } from "../../test/support/cli.ts";
import { timeNode } from "./contenders.ts";

/** A bfloat16 model, by default with Adam. Every row is a different window on one pool of noise. */
export function noisyRun(shapes: Iterable<[string, Shape]>, args: Record<string, PyValue>, withAdam = true): Snapshot {
  const bytes = memoryBytes(Float32Array.from({ length: 2 ** 20 }, (_, at) => Math.sin(at * at)));
  const pool = { kind: "stored", dtype: "float32", bytes, position: 0, length: bytes.size } as const;
  let start = 0;
  const noise = (shape: Shape) => tensorOver(pool, shape, start++, shape.length === 2 ? [5, 1] : [1]);
  const entries = [...shapes].flatMap(([parameter, shape]) => {
    const states = { param: noise(shape), exp_avg: noise(shape), exp_avg_sq: noise(shape) };
    const weight = isTrained(parameter) ? cast(states.param, "bfloat16") : states.param;
    return [
      entryAt([parameter], weight, { kind: "weight", parameter }),
      ...Object.entries(withAdam && isTrained(parameter) ? states : {}).map(([state, tensor]) =>
        entryAt(["optimizer", parameter, state], tensor, { kind: "optimizer", parameter, state }),
      ),
    ];
  });
  const options = dict({ lr: 0.001, betas: tuple(0.9, 0.95), weight_decay: float(0) });
  return {
    format: "memory",
    origin: "memory",
    entries: [...entries, entryAt(["args"], dict(args), { kind: "other" })],
    sideFiles: new Map(),
    optimizer: withAdam ? { step: 100, groups: [{ parameters: [], options }] } : undefined,
  };
}

/** Writes `folder/checkpoint`. With `sparse`, that is the step alone, and its tensors are holes. */
export async function saveRun(
  folder: string,
  write: Writer,
  run: Snapshot,
  options: FormatOptions,
  sparse = false,
): Promise<void> {
  const output = await write(run, { options, report: new Report(), reading: {} });
  assert(output.kind === "run");
  const pathOf = (name: string): string => path.join(folder, "checkpoint", name);
  if (sparse) {
    for (const file of planFiles(output.files)) writeSparse(pathOf(file.name), file);
    return;
  }
  const files = output.files.map((file) => ({ ...file, name: `${output.step}/${file.name}` }));
  const plan = planFiles([...files, textFile(output.tracker.name, output.tracker.text)]);
  await execute(plan, ({ name, size }) => localStorage.create(pathOf(name), size, { sync: false }));
}

function writeSparse(target: string, { segments, size }: PlannedFile): void {
  fs.mkdirSync(path.dirname(target), { recursive: true });
  const descriptor = fs.openSync(target, "w");
  fs.ftruncateSync(descriptor, size);
  let position = 0;
  for (const segment of segments) {
    const bytes = isSlot(segment) ? undefined : "render" in segment ? segment.render(() => 0) : segment;
    if (bytes) fs.writeSync(descriptor, bytes, 0, bytes.length, position);
    position += isSlot(segment) ? segment.tensor.byteLength : segment.length;
  }
  fs.closeSync(descriptor);
}

/** Each tensor's name and SHA-256. */
export function hashesOf(checkpoint: string): string[] {
  const { tensors } = JSON.parse(timeNode([CLI, "inspect", checkpoint, "--hash", "--json"]).stdout);
  return Object.entries<{ sha256: string }>(tensors)
    .map(([name, { sha256 }]) => `${name} ${sha256}`)
    .sort();
}
