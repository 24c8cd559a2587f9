import { copiedFile, type OutputFile } from "../../engine/plan.ts";
import { keepModelFiles, readConfig, withModelCode } from "../../models/model-files.ts";
import { restoreTies } from "../../models/ties.ts";
import { findModel } from "../../models/transformers/model.ts";
import { modelWeights } from "../../models/weights.ts";
import { assertDistinctNames, type Entry, entryAt, isTensorEntry } from "../../state/entry.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { assertNotForeign } from "../../state/tensors-only.ts";
import { joinContainers, nest } from "../../state/tree.ts";
import { assertRankCount, rowShards } from "../../tensor/layouts/rows.ts";
import { stepFolderName, TRACKER_FILE } from "../run-folder.ts";
import { tensorArchiver, torchArchive } from "../torch/write.ts";
import type { Output, WriteContext, Writer } from "../writer.ts";
import { META_FILE } from "./lightning.ts";
import { isOneObject, recordKeys } from "./nesting.ts";
import { dataFileName, dcpDataFile, dcpIndexFile, type Item } from "./write.ts";

export const writeDcp: Writer = async (snapshot, context) => {
  const { options, report } = context;
  const ranks = options.ranks ?? snapshot.ranks ?? 1;
  assertRankCount(ranks);
  if (options.release) return writeRelease(snapshot, context, ranks);

  const sideFiles = await withModelCode(snapshot.sideFiles, report);
  const perRank = [...sideFiles.keys()].filter((name) => /_rank_\d+\./.test(name));
  if (perRank.length > 0 && ranks !== snapshot.ranks) {
    report.warn(
      `per-rank state, such as ${perRank[0]}, was copied as it is: it fits ${perRank.length} ranks, not ${ranks}`,
    );
  }
  const copies = Array.from(sideFiles, ([name, bytes]) => copiedFile(name, bytes));
  const meta = splitMetaFile(snapshot);
  const entries = joinContainers(meta.entries, snapshot.tree, isOneObject);
  return { kind: "folder", files: [...copies, ...meta.files, ...dcpFiles(entries, ranks, snapshot.origin)] };
};

/** What came from `meta.pt` goes back there, since Lightning looks for it nowhere else. */
function splitMetaFile({ entries, tree, metaKeys }: Snapshot): { entries: Entry[]; files: OutputFile[] } {
  const isMeta = ({ path, role }: Entry): boolean => role?.kind === "other" && !!metaKeys?.includes(String(path[0]));
  const segments = metaKeys && torchArchive(nest(entries.filter(isMeta), tree), () => META_FILE);
  return { entries: entries.filter((entry) => !isMeta(entry)), files: segments ? [{ name: META_FILE, segments }] : [] };
}

async function writeRelease(snapshot: Snapshot, { report }: WriteContext, ranks: number): Promise<Output> {
  const modelFiles = await keepModelFiles(snapshot.sideFiles, report);
  const [stored, config] = [modelWeights(snapshot, report), await readConfig(modelFiles)];
  const weights = restoreTies(stored, config, report, await findModel(config, [...stored.keys()]));
  const entries = Array.from(weights, ([name, { value }]) => entryAt(["model", name], value));
  const copies = Array.from(modelFiles, ([name, bytes]) => copiedFile(name, bytes));
  return {
    kind: "run",
    step: stepFolderName("release"),
    files: [...copies, ...dcpFiles(entries, ranks, snapshot.origin)],
    tracker: { name: TRACKER_FILE, text: "release" },
  };
}

function dcpFiles(entries: readonly Entry[], ranks: number, origin: string): OutputFile[] {
  assertDistinctNames(entries, origin);
  const itemsOf = entries.map((entry): ((rank: number) => Item | undefined) => {
    const { name, path } = entry;
    if (!isTensorEntry(entry)) {
      assertNotForeign(entry, origin);
      const item: Item = { kind: "object", name, path, value: entry.value };
      return (rank) => (rank === 0 ? item : undefined);
    }
    const shardOf = rowShards(entry.value, ranks, name, origin);
    return (rank) => {
      const shard = shardOf(rank);
      return (
        shard && {
          kind: "chunk",
          name,
          path,
          value: shard.tensor,
          offset: shard.offset,
          globalShape: entry.value.shape,
        }
      );
    };
  });
  const archiver = tensorArchiver();
  const dataFiles = Array.from({ length: ranks }, (_, rank) => {
    function* items(): Generator<Item> {
      for (const itemOf of itemsOf) {
        const item = itemOf(rank);
        if (item) yield item;
      }
    }
    return dcpDataFile(dataFileName(rank), { [Symbol.iterator]: items }, archiver);
  });
  const shares = dataFiles.map(({ index }) => index);
  return [...dataFiles.map(({ file }) => file), dcpIndexFile(shares, [], recordKeys(entries))];
}
