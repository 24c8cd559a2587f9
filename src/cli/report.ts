// Writes the page of `inspect --html`.
import { getOrInsert } from "../collections.ts";
import { type Inspection, shardsOf } from "../operations/inspect.ts";
import { repr } from "../state/repr.ts";
import { formatBytes, formatCount, printable } from "./output.ts";
import { pageAt } from "./page-file.ts";
import type { ReportData, ReportFile } from "./report-data.ts";

const MAX_VALUE_LENGTH = 400;
/** In the names of DCP's and Paddle's files, then of DeepSpeed's and per-rank FSDP's. */
const RANK = /^(?:__)?(\d+)_\d+\.distcp$|(?:zero_pp|world_size_\d+)_rank_(\d+)/;

export async function writeReport(inspection: Inspection, path: string): Promise<void> {
  await (await pageAt(path)).write("page", reportData(inspection));
}

function reportData({ snapshot, step, parameters, tensors, objects }: Inspection): ReportData {
  const [files, cuts] = [new Map<string, number>(), new Map<string, number>()];
  const described = tensors.map(({ name, value, role, sha256 }) => {
    const cut: number[] = [];
    for (const { file = "", offset, size } of shardsOf(value, snapshot.origin))
      cut.push(numberIn(files, file), ...offset, ...size);
    return {
      name: printable(name),
      dtype: value.dtype,
      shape: value.shape,
      bytes: value.byteLength,
      group: role?.kind ?? "other",
      cut: numberIn(cuts, JSON.stringify(cut)),
      sha256,
    };
  });
  const facts = {
    format: snapshot.format,
    step,
    ranks: snapshot.ranks,
    parameters: parameters > 0 ? formatCount(parameters) : undefined,
    size: formatBytes(described.reduce((sum, { bytes }) => sum + bytes, 0)),
  };
  return {
    origin: printable(snapshot.origin),
    facts: Object.entries(facts).flatMap(([label, value]) => (value === undefined ? [] : [[label, String(value)]])),
    warnings: (snapshot.warnings ?? []).map(printable),
    tensors: described,
    objects: objects.map(({ name, value }) => ({ name: printable(name), text: shortened(repr(value)) })),
    files: Array.from(files.keys(), describeFile),
    cuts: Array.from(cuts.keys(), (cut) => JSON.parse(cut)),
  };
}

function describeFile(name: string): ReportFile {
  const match = RANK.exec(name);
  return { name: printable(name), rank: match ? Number(match[1] ?? match[2]) : undefined };
}

function shortened(text: string): string {
  return printable(text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text);
}

/** Numbers keys in the order that they are first met. */
function numberIn(numbers: Map<string, number>, key: string): number {
  return getOrInsert(numbers, key, () => numbers.size);
}
