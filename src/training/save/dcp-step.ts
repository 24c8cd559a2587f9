// A step as a DCP folder: a data file and an extra state file for each rank, and one index.
import type { ProcessGroup } from "../../comm/process-group.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import type { OutputFile } from "../../engine/plan.ts";
import type { IndexEntry } from "../../formats/dcp/index-file.ts";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../formats/dcp/write.ts";
import { extraStateFile, rankCountRecord } from "../../formats/extra-state.ts";
import { torchArchive } from "../../formats/torch/write.ts";
import { EXTRA_STATE } from "../state/leaves.ts";
import type { Capture } from "./capture.ts";
import type { StepFiles } from "./commit.ts";

type Ranks = Pick<ProcessGroup, "rank" | "size">;

export function dcpStep({ items, extraState, order }: Capture, group: Ranks): StepFiles<IndexEntry[]> {
  const { file, index } = dcpDataFile(dataFileName(group.rank), items);
  const files = [file, ...extraStateFiles(extraState, group)];
  return { files, share: index, finalFiles: (shares) => [dcpIndexFile(shares, order)] };
}

export function extraStateFiles(extraState: PyValue | undefined, { rank, size }: Ranks): OutputFile[] {
  if (extraState === undefined) return [];
  return [
    {
      name: extraStateFile(rank),
      segments: torchArchive(extraState, () => EXTRA_STATE, undefined, rankCountRecord(size)),
    },
  ];
}
