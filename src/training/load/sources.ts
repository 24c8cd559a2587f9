// The two ways that stored state reaches a rank: it reads for itself, or other ranks read for it.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { mapConcurrently } from "../../concurrency.ts";
import { entriesOf, type PyValue } from "../../encodings/pickle/values.ts";
import { DEFAULT_MEMORY } from "../../engine/budget.ts";
import { type ExecuteOptions, execute } from "../../engine/execute.ts";
import { planFiles, type Slot } from "../../engine/plan.ts";
import { readInto } from "../../engine/read.ts";
import { assertUndamaged, openContainers, unpacked } from "../../engine/unpack.ts";
import { extraStateFile, extraStateRanks } from "../../formats/extra-state.ts";
import { readTorchFile } from "../../formats/torch/read.ts";
import { torchArchive } from "../../formats/torch/write.ts";
import type { Entry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { memoryBytes, readAll } from "../../storage/bytes.ts";
import type { Box } from "../../tensor/box.ts";
import { isKnownCover, withExactCover } from "../../tensor/cover.ts";
import { overlaps } from "../../tensor/overlaps.ts";
import { slice } from "../../tensor/primitives.ts";
import { type ByteSource, rootOf } from "../../tensor/source.ts";
import { cast, type Piece, piecesIn, Tensor } from "../../tensor/tensor.ts";
import { type Holding, packHoldings } from "../holdings.ts";
import { Batches } from "../reshard/batches.ts";
import { Move, type MoveOptions } from "../reshard/move.ts";
import { planOnRoot } from "../root.ts";
import type { Leaves, TensorLeaf } from "../state/leaves.ts";
import type { Found, Wanted } from "./match.ts";

/** What a rank has of a checkpoint before it changes its state. */
export interface Delivery {
  readonly values: ReadonlyMap<string, PyValue>;
  /** This rank's file, if there is one. */
  readonly extraState: ByteSource | undefined;
  readonly extraStateRanks: readonly number[];
  /** What this rank will read. */
  readonly reads: readonly Slot[];
  /** Fills the tensors. All ranks call it. */
  fill(reading: ExecuteOptions): Promise<void>;
}

/** This rank's view of the checkpoint, if it has one. */
export interface View {
  readonly snapshot: Snapshot;
  readonly found: ReadonlyMap<string, Found>;
  /** The entries that fill nothing. */
  readonly unused: readonly Entry[];
}

/** Whether this rank sees all the files that a tensor lies in. */
export function isReadable(tensor: Tensor): boolean {
  return isKnownCover(tensor) || piecesIn(tensor).every(({ source }) => rootOf(source).kind !== "damaged");
}

/** Looks inside the containers that `reads` lie in, so that damage there is found before anything changes. */
export async function assertReadable(reads: readonly Slot[]): Promise<void> {
  await openContainers(reads.map(({ tensor }) => tensor));
  for (const { name, tensor } of reads) assertUndamaged(unpacked(tensor), name);
}

export function readOwn(
  group: ProcessGroup,
  { snapshot, found }: View,
  leaves: Leaves,
  options: MoveOptions,
): Delivery {
  const { origin, sideFiles } = snapshot;
  const stored = (name: string): PyValue | undefined => {
    const { value, damage } = found.get(name) ?? {};
    if (damage) throw damage;
    return value;
  };
  const reads = leaves.tensors.flatMap(({ name, dtype, parts }) => {
    const global = stored(name);
    if (!(global instanceof Tensor)) return [];
    const near = nearParts(withExactCover(global, name, origin), parts);
    return parts.map((part, at) => ({ name, tensor: cast(slice(near[at], part), dtype), into: part.memory }));
  });
  return {
    values: new Map(leaves.values.flatMap(({ name }) => (found.has(name) ? [[name, stored(name) as PyValue]] : []))),
    extraState: sideFiles.get(extraStateFile(group.rank)),
    extraStateRanks: extraStateRanks(sideFiles.keys()),
    reads,
    fill: (reading) =>
      group.collectively("reading tensors", () =>
        (leaves.remote?.fill ?? readInto)(reads, { ...options, ...reading, origin }),
      ),
  };
}

/** For each part, a tensor with the pieces that reach into it, so that slicing many parts is not quadratic. */
function nearParts(cover: Tensor, parts: readonly Box[]): Tensor[] {
  if (parts.length === 1) return [cover];
  const near = new Map(parts.map((part) => [part, [] as Piece[]]));
  for (const [part, piece] of overlaps(parts, piecesIn(cover))) near.get(part)?.push(piece);
  return parts.map((part) => new Tensor(cover.dtype, cover.shape, near.get(part) as Piece[]));
}

/** Plans the filling of `targets` from what each rank can read. One rank, the `reporter`, tells of what it cannot. */
export function planFromFiles(
  group: ProcessGroup,
  view: View | undefined,
  wanted: Wanted,
  targets: readonly TensorLeaf[],
  options: MoveOptions & { reporter: boolean },
): Promise<Move> {
  const stored = [...(view?.found ?? [])].flatMap(([name, { value }]) =>
    value instanceof Tensor && typeof wanted.get(name) !== "string" ? { name, tensor: value } : [],
  );
  const sources = new Map(stored.map(({ name, tensor }) => [name, readablePart(tensor)]));
  const lost = options.reporter ? packHoldings(lostParts(stored)) : undefined;
  return Move.agree(group, { sources, targets, lost }, options);
}

function readablePart(tensor: Tensor): Tensor {
  if (isReadable(tensor)) return tensor;
  const readable = piecesIn(tensor).filter(({ source }) => rootOf(source).kind !== "damaged");
  return new Tensor(tensor.dtype, tensor.shape, readable);
}

function* lostParts(stored: readonly Slot[]): Generator<Holding> {
  for (const { name, tensor } of stored.filter(({ tensor }) => !isReadable(tensor))) {
    const boxes = piecesIn(tensor).flatMap(({ offset, size, source }) => {
      const root = rootOf(source);
      return root.kind === "damaged" ? { offset, size, file: root.error.message } : [];
    });
    yield { name, dtype: tensor.dtype, shape: tensor.shape, boxes };
  }
}

/** Each wanted value that some rank can read, sent to all by the first that can. */
export async function relayValues(
  group: ProcessGroup,
  view: View | undefined,
  wanted: Wanted,
): Promise<Map<string, PyValue>> {
  const canRead = ({ value, damage }: Found): boolean => !damage && (!(value instanceof Tensor) || isReadable(value));
  const found = [...(view?.found ?? [])].filter(([name, it]) => typeof wanted.get(name) === "string" && canRead(it));
  const names = found.map(([name]) => name);
  const own = await planOnRoot(group, "finding plain values", names, (all) => {
    const taken = new Set<string>();
    return all.map((offered) => new Set(offered.filter((name) => !taken.has(name) && taken.add(name))));
  });
  const packed = await group.collectively("reading plain values", () => {
    const share = new Map(found.filter(([name]) => own.has(name)).map(([name, { value }]) => [name, value]));
    return share.size > 0 ? archived(share) : undefined;
  });
  const values = new Map<string, PyValue>();
  for (const bytes of await group.allGather(packed)) {
    const share = bytes && entriesOf(await readTorchFile(memoryBytes(bytes)));
    for (const [name, value] of share ?? []) values.set(name as string, value);
  }
  return values;
}

/** As torch.save bytes, which keep Python's types and any tensors inside. */
export async function archived(value: PyValue): Promise<Uint8Array> {
  const plan = planFiles([{ name: "values", segments: torchArchive(value, () => "a plain value") }]);
  const address = new Uint8Array(plan[0].size);
  const nothing = async (): Promise<void> => {};
  const sink = { address: { buffer: address.buffer, byteOffset: 0 }, finish: nothing, abort: nothing };
  await execute(plan, async () => sink, { threads: 1 });
  return address;
}

/** Each rank's own extra state file, sent a batch at a time by a rank that sees it. */
export async function relayExtraState(
  group: ProcessGroup,
  snapshot: Snapshot | undefined,
  wants: boolean,
): Promise<Pick<Delivery, "extraState" | "extraStateRanks">> {
  const fileOf = (rank: number): ByteSource | undefined => snapshot?.sideFiles.get(extraStateFile(rank));
  const sizes = new Map(
    extraStateRanks(snapshot?.sideFiles.keys() ?? []).map((rank) => [rank, fileOf(rank)?.size ?? 0]),
  );
  const { saved, moves, count } = await planOnRoot(group, "finding extra state", { sizes, wants }, (all) => {
    const holders = new Map(
      all.flatMap(({ sizes }, from) => Array.from(sizes, ([to, size]) => [to, { from, to, size }])),
    );
    const saved = [...holders.keys()].sort((a, b) => a - b);
    const batches = new Batches(all.length, DEFAULT_MEMORY);
    const shares = all.map((): { from: number; to: number; size: number; batch: number }[] => []);
    for (const { from, to, size } of holders.values()) {
      if (!all[to]?.wants || all[to].sizes.has(to)) continue;
      const batch = batches.place([[from, size]]);
      for (const rank of [from, to]) shares[rank].push({ from, to, size, batch });
    }
    return shares.map((moves) => ({ saved, moves, count: batches.count }));
  });
  let extraState = fileOf(group.rank);
  for (let batch = 0; batch < count; batch++) {
    const due = moves.filter((move) => move.batch === batch);
    const send = await group.collectively("reading extra state", () =>
      mapConcurrently(
        due.filter(({ from }) => from === group.rank),
        async ({ to }) => ({ rank: to, bytes: await readAll(fileOf(to) as ByteSource) }),
      ),
    );
    const receive = due.flatMap(({ from, to, size }) =>
      to === group.rank ? { rank: from, bytes: new Uint8Array(size) } : [],
    );
    await group.exchange({ send, receive });
    if (receive.length > 0) extraState = memoryBytes(receive[0].bytes, extraStateFile(group.rank));
  }
  return { extraState, extraStateRanks: saved };
}
