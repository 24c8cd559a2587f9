// A step as a DCP folder: a data file and an extra state file for each rank, and one index.
import type { ProcessGroup } from "../../comm/process-group.ts";
import { unpickle } from "../../encodings/pickle/read.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { pickle } from "../../encodings/pickle/write.ts";
import type { OutputFile } from "../../engine/plan.ts";
import type { IndexEntry } from "../../formats/dcp/index-file.ts";
import { recordKeys } from "../../formats/dcp/nesting.ts";
import { dataFileName, dcpDataFile, dcpIndexFile } from "../../formats/dcp/write.ts";
import { extraStateFile, rankCountRecord } from "../../formats/extra-state.ts";
import { torchArchive } from "../../formats/torch/write.ts";
import { entryAt } from "../../state/entry.ts";
import { EXTRA_STATE } from "../state/leaves.ts";
import type { Capture } from "./capture.ts";
import type { StepFiles } from "./commit.ts";

type Step<Key> = string | number | { readonly key: Key };
type Ranks = Pick<ProcessGroup, "rank" | "size">;

/** A rank's part of the index, as JSON can hold it. */
interface Share {
  /** Its entries as JSON text, so that rank 0 has objects for only one rank's at a time. */
  readonly index: string;
  /** The paths with a dict key that is no string. Each such key is pickled, in base64. */
  readonly keyed: Step<string>[][];
}

export function dcpStep({ items, extraState, order }: Capture, group: Ranks): StepFiles<Share> {
  const { file, index } = dcpDataFile(dataFileName(group.rank), items);
  const keyed = items
    .filter(({ path }) => path.some((step) => typeof step === "object"))
    .map(({ path }) => withKeys(path, (key: PyValue) => pickle(key).toString("base64")));
  const indexFile = (shares: Share[]): OutputFile => {
    const paths = shares.flatMap(({ keyed }) =>
      keyed.map((path) => withKeys(path, (key: string) => unpickle(Buffer.from(key, "base64")))),
    );
    return dcpIndexFile(entriesIn(shares), order, recordKeys(paths.map((path) => entryAt(path, null))));
  };
  const files = [file, ...extraStateFiles(extraState, group)];
  return { files, share: { index: JSON.stringify([...index]), keyed }, finalFiles: (shares) => [indexFile(shares)] };
}

function* entriesIn(shares: readonly Share[]): Generator<IndexEntry[]> {
  for (const { index } of shares) yield JSON.parse(index);
}

function withKeys<From, To>(path: readonly Step<From>[], change: (key: From) => To): Step<To>[] {
  return path.map((step) => (typeof step === "object" ? { key: change(step.key) } : step));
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
