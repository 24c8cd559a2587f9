import { PyGlobal, reachableFrom } from "../../encodings/pickle/values.ts";
import { copiedFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { assertDistinctNames, type Entry, isTensorEntry, nameOf, stepName } from "../../state/entry.ts";
import { assertNotForeign, tensorsOnly } from "../../state/tensors-only.ts";
import { nest } from "../../state/tree.ts";
import { isNarrowFloat } from "../../tensor/dtype.ts";
import { assertRankCount, rowShards } from "../../tensor/layouts/rows.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Writer } from "../writer.ts";
import { internalNames } from "./arrays.ts";
import { pickleMetadata, type StoredTensor } from "./metadata.ts";
import { paddleFile } from "./write.ts";

/** As `paddle.save` does. */
export const writePaddleFile: Writer = async (snapshot, { options, report }) => {
  if (options.ranks !== undefined) {
    const hint = `For a distributed checkpoint, give a folder's name and ${option("to", "paddle")}`;
    throw new RestitchError("invalid", `${option("ranks")} means nothing for a single file`, { hint });
  }
  const entries = report.keep(snapshot.entries, (entry) => {
    assertNotForeign(entry, snapshot.origin);
    return needsTorch(entry) && "Paddle could not load it without torch";
  });
  const tensors = entries.filter(isTensorEntry);
  const narrow = tensors.find(({ value }) => isNarrowFloat(value.dtype));
  if (narrow) {
    throw new RestitchError("unsupported", `a paddle.save file cannot tell ${narrow.value.dtype} from int8`, {
      tensor: narrow.name,
      hint: "Write a folder, whose metadata records the dtype",
    });
  }
  for (const name of snapshot.sideFiles.keys()) report.omitFile(name, "the output is a single file");
  const names = new Map(tensors.map(({ name, value }) => [value, name]));
  return { kind: "file", segments: paddleFile(nest(entries, snapshot.tree), names) };
};

/** As `paddle.distributed.save_state_dict` does, from ranks that each hold rows. */
export const writePaddleFolder: Writer = async (snapshot, { options, report }) => {
  const { origin } = snapshot;
  const ranks = options.ranks ?? snapshot.ranks ?? 1;
  assertRankCount(ranks);
  const entries = tensorsOnly(snapshot.entries, report, origin);
  if (entries.length === 0) throw new RestitchError("invalid", "there are no tensors to write", { file: origin });
  assertDistinctNames(entries, origin);

  const shares = Array.from({ length: ranks }, () => new Map<string, Tensor>());
  const stored = entries.map(({ name, path, value: tensor }): StoredTensor => {
    const { dtype, shape } = tensor;
    const shards = Array.from(shares.keys(), rowShards(tensor, ranks, name, origin)).filter((it) => it !== undefined);
    const pieces = shards.map(({ tensor: shard, offset }, rank) => {
      shares[rank].set(name, shard);
      internalNames.set(shard, internalNames.get(tensor) ?? name);
      return { offset, size: shard.shape, dtype, globalShape: shape, files: [dataFileName(rank)] };
    });
    return { name, path: nameOf(path) === name && path.length > 0 ? path.map(stepName) : [name], pieces };
  });
  const files = [
    ...Array.from(snapshot.sideFiles, ([name, bytes]) => copiedFile(name, bytes)),
    ...shares.map((share, rank) => ({
      name: dataFileName(rank),
      segments: paddleFile(share, new Map(Array.from(share, ([name, shard]) => [shard, name]))),
    })),
    { name: "0.metadata", segments: [pickleMetadata(stored)] },
  ];
  return { kind: "folder", files };
};

function dataFileName(rank: number): string {
  return `${rank}_0.distcp`;
}

function needsTorch({ value }: Entry): boolean {
  return [...reachableFrom(value)].some((each) => each instanceof PyGlobal && /^torch(\.|$)/.test(each.module));
}
