// Turns a job's state into what this rank must write, in no particular format.
import { createHash } from "node:crypto";
import { inspect, isDeepStrictEqual } from "node:util";
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import { RestitchError } from "../../errors.ts";
import type { Item } from "../../formats/dcp/write.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import { option } from "../../option-names.ts";
import { entryAt } from "../../state/entry.ts";
import { withRoles } from "../../state/roles.ts";
import { memoryBytes, wholeRange } from "../../storage/bytes.ts";
import type { ByteRange } from "../../tensor/source.ts";
import { piecesIn, Tensor, tensorOver } from "../../tensor/tensor.ts";
import { formatType, holdingsOf, Problems } from "../holdings.ts";
import { agreeOnRoot, disagreements, planWithCommon } from "../root.ts";
import {
  EXTRA_STATE,
  isEmptyContainer,
  type LeafReader,
  type Leaves,
  type LocalPart,
  type TensorLeaf,
  tensorLeaf,
  type ValueLeaf,
} from "../state/leaves.ts";
import { shard, tensorIn } from "../state/shard.ts";
import { toPython } from "../state/to-python.ts";
import { BufferPool } from "./pool.ts";
import { type Replica, ReplicaComparer } from "./replicas.ts";
import { chooseWriters, type Duty, dutyOf, type RankContents } from "./writers.ts";

/** One rank's share of a step. */
export interface Capture {
  readonly items: readonly Item[];
  readonly extraState: PyValue | undefined;
  /** For rank 0: the names of all ranks' tensors, in the order of the state. */
  readonly order: readonly string[];
}

/** What a rank tells rank 0 before each save. */
interface Summary {
  readonly iteration: Iteration;
  readonly changed: boolean;
  readonly valuesDigest: string;
}

const SHARD_HINT = "Declare a rank's part as a shard";
const NO_MEMORY = new Uint8Array(0);
export const digest = (data: string | Uint8Array): string => createHash("sha1").update(data).digest("base64");

/** What stands for a tensor inside a plain value, when ranks compare theirs. */
function outline(tensor: Tensor): PyValue {
  const sums = piecesIn(tensor).map(({ source }) => ("crc" in source ? source.crc : undefined));
  return `${formatType(tensor)} ${sums}`;
}

export class Capturer {
  /** The Python values that the last load found, by name. They say which types to save. */
  loaded: ReadonlyMap<string, PyValue> = new Map();
  readonly #pool = new BufferPool();
  readonly #replicas = new ReplicaComparer();
  #plan: { contents: RankContents; duty: Duty } | undefined;

  /** With `copy`, the result no longer refers to the state, and is good until the next call. */
  async capture(group: ProcessGroup, read: LeafReader, iteration: Iteration, copy: boolean): Promise<Capture> {
    const { leaves, values, extraState } = await group.collectively("reading the state", async () => {
      assertIteration(iteration);
      const leaves = withStepTensors(await read(iteration === "release" ? "model" : undefined));
      if (group.size > 1) assertNotMisspelt(leaves);
      // As in torch, an empty object leaves no trace: on another rank it may well have entries.
      const values = leaves.values.filter(({ value }) => leaves.remote || !isEmptyContainer(value));
      const convert = ({ value, path, name }: Omit<ValueLeaf, "assign">): PyValue =>
        leaves.remote ? (value as PyValue) : toPython(value, path, this.loaded.get(name));
      return {
        leaves,
        values: new Map(values.map((leaf) => [leaf.name, { ...leaf, value: convert(leaf) }])),
        extraState: leaves.extraState && convert({ ...leaves.extraState, name: EXTRA_STATE, path: [EXTRA_STATE] }),
      };
    });
    const digests = new Map(Array.from(values, ([name, { value }]) => [name, digest(pickle(value, outline))]));
    const duty = await this.#agree(group, leaves, iteration, digests);
    await this.#replicas.assertAlike(
      group,
      replicasToCompare(leaves, duty),
      `${SHARD_HINT}, or put it in ${option("extraState")}`,
    );

    const chunks = leaves.tensors.flatMap((leaf) => ownParts(leaf, duty).map((part) => ({ leaf, ...part })));
    const copies = copy && (await group.collectively("copying the state", () => this.#copy(leaves, chunks)));
    const items = chunks.map(({ leaf: { name, path, dtype, shape }, offset, size, tensor }, index): Item => {
      const value = copies ? tensorOver({ kind: "stored", dtype, ...copies[index] }, size) : tensor;
      return { kind: "chunk", name, path, offset, globalShape: shape, value };
    });
    for (const name of duty.values) {
      const { path, value } = values.get(name) as ValueLeaf & { value: PyValue };
      items.push({ kind: "object", name, path, value });
    }
    return { items, extraState, order: duty.order };
  }

  releaseMemory(): void {
    this.#pool.release();
  }

  async #copy({ remote }: Leaves, parts: readonly LocalPart[]): Promise<ByteRange[]> {
    const ranges = parts.map(({ memory }) => memory);
    return remote?.copy(ranges) ?? this.#pool.copy(ranges).map((copy) => wholeRange(memoryBytes(copy)));
  }

  /** Checks that the ranks mean one step and one set of values, and plans again only if some rank's shapes changed. */
  async #agree(group: ProcessGroup, leaves: Leaves, iteration: Iteration, digests: Map<string, string>): Promise<Duty> {
    const contents: RankContents = {
      tensors: holdingsOf(leaves.tensors),
      values: [...digests.keys()],
      hasExtraState: leaves.extraState !== undefined,
    };
    const isNew = !isDeepStrictEqual(contents, this.#plan?.contents);
    const summary = { iteration, changed: isNew, valuesDigest: digest([...digests].join()) };
    const { changed, alike } = await agreeOnRoot(group, "starting a save", summary, compareSummaries);
    if (!alike) await agreeOnRoot(group, "comparing plain values", digests, assertValuesAgree);
    if (changed || !this.#plan) {
      this.#plan = {
        contents,
        duty: dutyOf(...(await planWithCommon(group, "planning a save", contents, chooseWriters))),
      };
    }
    return this.#plan.duty;
  }
}

export function assertIteration(iteration: Iteration): void {
  if (iteration !== "release" && !(Number.isSafeInteger(iteration) && iteration >= 0)) {
    throw new RestitchError("invalid", `iteration must be a count of steps or "release", not ${inspect(iteration)}`);
  }
}

export function assertSameIteration(all: readonly { iteration: Iteration }[]): void {
  const [{ iteration }] = all;
  const odd = all.findIndex((other) => other.iteration !== iteration);
  if (odd >= 0) {
    throw new RestitchError("invalid", `rank 0 saves iteration ${iteration}, and rank ${odd} ${all[odd].iteration}`);
  }
}

function compareSummaries(all: Summary[]): { changed: boolean; alike: boolean } {
  assertSameIteration(all);
  const [{ valuesDigest }] = all;
  return { changed: all.some((it) => it.changed), alike: all.every((it) => it.valuesDigest === valuesDigest) };
}

/** Only one rank's value is written, so another that differs would be lost. */
function assertValuesAgree(byRank: Map<string, string>[]): void {
  const problems = new Problems();
  for (const [name, ranks] of disagreements(byRank)) {
    problems.add(name, `it differs between ${ranks}`, "invalid", `Put it in ${option("extraState")}`);
  }
  problems.throwIfAny();
}

/** Under the key that Python trainers use, each rank's own tensors would pass for replicas, and all but one be lost. */
function assertNotMisspelt({ tensors }: Leaves): void {
  const tensor = tensors.find(({ path }) => path[0] === "extra_state")?.name;
  if (tensor === undefined) return;
  throw new RestitchError("invalid", "only one rank's would be saved", { tensor, hint: "Call the key extraState" });
}

/** torch keeps a parameter's step in a float32 scalar, and cannot load it from anything else. */
function withStepTensors(leaves: Leaves): Leaves {
  if (leaves.remote) return leaves;
  const isStep = ({ name, value }: ValueLeaf): boolean =>
    typeof value === "number" && /^optimizer\.state\..+\.step$/.test(name);
  const steps = leaves.values.filter(isStep).map(({ name, path, value }) => ({
    ...tensorLeaf(shard(Float32Array.of(value as number), { shape: [] }), path),
    name,
  }));
  return { ...leaves, tensors: [...leaves.tensors, ...steps], values: leaves.values.filter((leaf) => !isStep(leaf)) };
}

/** Buffers, such as a batch norm's statistics, may differ between the ranks that hold them. Optimizer state may not. */
function replicasToCompare({ tensors }: Leaves, { replicated }: Duty): Replica[] {
  const shared = tensors.filter(({ name }) => replicated.has(name));
  const entries = withRoles(shared.map(({ path, dtype, shape }) => entryAt(path, new Tensor(dtype, shape, []))));
  return shared
    .filter(({ mustAgree }, at) => mustAgree ?? entries[at].role?.kind === "optimizer")
    .flatMap(({ name, parts }) =>
      (replicated.get(name) ?? []).map((index) => {
        const { offset, size, tensor } = parts[index];
        return { name, key: `${name} ${offset} ${size}`, tensor };
      }),
    );
}

function ownParts({ name, dtype, shape, parts }: TensorLeaf, { boxes }: Duty): LocalPart[] {
  const indexes = boxes.get(name);
  if (indexes?.length === 0)
    return [{ offset: shape.map(() => 0), size: shape, tensor: tensorIn(NO_MEMORY, dtype, shape), memory: NO_MEMORY }];
  return indexes?.map((index) => parts[index]) ?? [];
}
