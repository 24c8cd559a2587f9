// A trainer's state, as the Checkpointer sees it. Python walks the state, and keeps the tensors.
import { entriesOf, type PyValue } from "../../encodings/pickle/values.ts";
import { isOneObject } from "../../formats/dcp/nesting.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { nameOf, type Path } from "../../state/entry.ts";
import { flatten, joinContainers } from "../../state/tree.ts";
import { memoryBytes } from "../../storage/bytes.ts";
import { volume } from "../../tensor/box.ts";
import { itemSize } from "../../tensor/dtype.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { tensorOver } from "../../tensor/tensor.ts";
import { archived } from "../../training/load/sources.ts";
import {
  assertDistinct,
  type Collection,
  EXTRA_STATE,
  type Leaves,
  RemoteState,
  type TensorLeaf,
  type ValueLeaf,
} from "../../training/state/leaves.ts";
import type { Call } from "../call.ts";
import { type ListedTensor, parseTensors } from "./manifest.ts";
import { StagingBuffer } from "./staging-buffer.ts";

interface Manifest {
  readonly tensors: Uint8Array;
  /** Each is `optional` if it is empty, and so asks only for what there is. */
  readonly values: [path: Path, optional: boolean][];
  readonly extraState: { readonly optional: boolean } | null;
  readonly collections: Collection[];
  /** For a save: the values by name, as torch.save writes a dict. */
  readonly archive?: Uint8Array;
}

const ELSEWHERE = new ArrayBuffer(0);
const nothing = (): void => {};

export function trainerState(call: Call, bufferPath: string, isUploaded: boolean): RemoteState {
  return new RemoteState(async (only, optimizers = []): Promise<Leaves> => {
    const manifest = await call.ask<Manifest>("walk", { only, optimizers: Buffer.from(JSON.stringify(optimizers)) });
    const { archive, collections, extraState } = manifest;
    const saved = archive && entriesOf(await readTorchFile(memoryBytes(archive, "the state's plain values")));
    const cell = (name: string, optional: boolean) => ({
      value: saved ? saved.get(name) : optional ? {} : null,
      assign: nothing,
    });
    const buffer = new StagingBuffer(bufferPath, call);
    const trainer = buffer.trainerBytes(isUploaded);
    const tensors = parseTensors(manifest.tensors).map((tensor) => leafOf(tensor, trainer));
    const values = manifest.values.flatMap(([path, optional]): ValueLeaf[] => {
      const leaf = { name: nameOf(path), path, ...cell(nameOf(path), optional) };
      return saved ? flattened(leaf) : [leaf];
    });
    assertDistinct([...tensors, ...values]);
    const prepare = async (found: ReadonlyMap<string, PyValue>, missing: readonly string[]): Promise<string[]> =>
      call.ask("prepare", { archive: await archived(new Map(found)), missing });
    return {
      tensors,
      values,
      collections,
      extraState: extraState ? cell(EXTRA_STATE, extraState.optional) : undefined,
      finishers: [() => call.ask("finish")],
      remote: { copy: buffer.copy, fill: buffer.fill, prepare },
    };
  });
}

/** The values inside one, as `dcp.load` will ask for them. */
function flattened({ path: outer, value, assign }: ValueLeaf): ValueLeaf[] {
  const tree = new Map([["", value as PyValue]]);
  return joinContainers(flatten(tree), tree, isOneObject).map((entry) => {
    const path = [...outer, ...entry.path.slice(1)];
    return { name: nameOf(path), path, value: entry.value, assign };
  });
}

function leafOf([path, dtype, shape, listed, mustAgree]: ListedTensor, bytes: ByteSource): TensorLeaf {
  const parts = listed.map(([offset, size, position]) => {
    const length = volume(size) * itemSize(dtype);
    const tensor = tensorOver({ kind: "stored", dtype, bytes, position, length }, size);
    return { offset, size, tensor, memory: { buffer: ELSEWHERE, byteOffset: position, byteLength: length } };
  });
  return { name: nameOf(path), path, dtype, shape, parts, mustAgree: mustAgree ?? undefined };
}
