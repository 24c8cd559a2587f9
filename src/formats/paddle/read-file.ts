// What `paddle.save` writes: one pickle with the tensors' bytes inside it, or a safetensors file.

import { unpickleInPlace } from "../../encodings/pickle/outline.ts";
import { entriesOf, itemsOf, lookup, type PyDict, PyTuple, type PyValue } from "../../encodings/pickle/values.ts";
import { errorsAbout, RestitchError } from "../../errors.ts";
import { cutShort, readRange } from "../../storage/bytes.ts";
import { isShape } from "../../tensor/box.ts";
import { concat, reshape } from "../../tensor/compose.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { Tensor } from "../../tensor/tensor.ts";
import { readSafetensors, startsAsSafetensors } from "../safetensors/read.ts";
import { asPaddleReads, internalNames, tensorOf, unwrap } from "./arrays.ts";
import { readChecksums } from "./checksums.ts";
import { NAME_TABLE, SLICE_TABLE, startsAsPickle } from "./names.ts";

export interface PaddleFileOptions {
  /** Keep Paddle's own tables, and large arrays in their slices. */
  raw?: boolean;
  /** Nothing but its content says that the file is Paddle's, so it may be any pickle. */
  doubtful?: boolean;
  /** Whether to check stored checksums. The default is true. */
  check?: boolean;
}

/** The saved value, with lazy tensors in it. */
export function readPaddleFile(bytes: ByteSource, options: PaddleFileOptions = {}): Promise<PyValue> {
  return errorsAbout({ file: bytes.name }, async () => {
    const head = await readRange(bytes, 0, Math.min(bytes.size, 9));
    if (startsAsSafetensors(head)) {
      const { tensors } = await readSafetensors(bytes, 0, options);
      return new Map(Array.from(tensors, ([name, tensor]) => [name, asPaddleReads(tensor)]));
    }
    if (startsAsPickle(head)) {
      const crcs = options.check === false ? undefined : await readChecksums(bytes);
      return unpickleInPlace(bytes, (value) => interpret(value, options, crcs));
    }
    if (head.length < 2) throw cutShort(bytes.name, 2, bytes.size);
    const reason =
      "it is not a pickle: Paddle's programs, inference weights and use_binary_format=True files cannot be read";
    throw new RestitchError("unsupported", reason, {
      hint: "Load it in Paddle, and save its state_dict() with paddle.save",
    });
  });
}

function interpret(root: PyValue, { raw, doubtful }: PaddleFileOptions, crcs?: ReadonlyMap<number, number>): PyValue {
  const state = entriesOf(root);
  const names = entriesOf(state?.get(NAME_TABLE));
  let found = 0;
  const value = replaceInContainers(root, (each) => {
    const wrapped = unwrap(each);
    const stored = tensorOf(wrapped?.array ?? each, crcs);
    if (!stored) return undefined;
    found++;
    const tensor = doubtful && !names && !wrapped ? stored : asPaddleReads(stored);
    if (wrapped?.name) internalNames.set(tensor, wrapped.name);
    return tensor;
  });
  if (doubtful && !names && found === 0)
    throw new RestitchError("unsupported", "it is a pickle with no tensors, and in no known checkpoint format");
  if (!state || raw) return value;

  joinSlices(state);
  for (const [key, name] of names ?? []) {
    const tensor = state.get(key);
    if (tensor instanceof Tensor && typeof name === "string") internalNames.set(tensor, name);
  }
  state.delete(NAME_TABLE);
  return value;
}

/** Changes dicts, lists and tuples in place, as `paddle.load` does. Other objects stay as they are. */
function replaceInContainers(root: PyValue, replacement: (value: PyValue) => PyValue | undefined): PyValue {
  const replaced = new Map<PyValue, PyValue>();
  const containers: (PyDict | PyValue[])[] = [];
  const visit = (value: PyValue): PyValue => {
    if (typeof value !== "object" || value === null) return value;
    if (!replaced.has(value)) {
      const result = replacement(value) ?? value;
      replaced.set(value, result);
      const children = result instanceof PyTuple ? result.items : Array.isArray(result) ? result : entriesOf(result);
      if (children) containers.push(children);
    }
    return replaced.get(value) ?? value;
  };
  const result = visit(root);
  for (const children of containers) {
    if (children instanceof Map) for (const [key, child] of children) children.set(key, visit(child));
    else for (const [index, child] of children.entries()) children[index] = visit(child);
  }
  return result;
}

function joinSlices(state: PyDict): void {
  for (const [key, record] of entriesOf(state.get(SLICE_TABLE)) ?? []) {
    const shape = itemsOf(lookup(record, "OriginShape"));
    const keys = itemsOf(lookup(record, "slices")) ?? [];
    const slices = keys.map((each) => state.get(each)).filter((slice) => slice instanceof Tensor);
    if (!isShape(shape) || keys.length === 0 || slices.length < keys.length)
      throw new RestitchError("damaged", "it was saved in slices, and some are missing", { tensor: String(key) });
    state.set(key, reshape(concat(slices, 0), shape));
    for (const each of keys) state.delete(each);
  }
  state.delete(SLICE_TABLE);
}
