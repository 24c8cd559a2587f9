// Writes the page of `inspect --html`.
import { type Inspection, shardsOf } from "../operations/inspect.ts";
import { repr } from "../state/repr.ts";
import { formatBytes, formatCount, printable } from "./output.ts";
import { pageAt } from "./page-file.ts";
import type { PackedCut, ReportData, ReportFile } from "./report-data.ts";

const MAX_VALUE_LENGTH = 400;
/** In the names of DCP's and Paddle's files, then of DeepSpeed's and per-rank FSDP's. */
const RANK = /^(?:__)?(\d+)_\d+\.distcp$|(?:zero_pp|world_size_\d+)_rank_(\d+)/;

export async function writeReport(inspection: Inspection, path: string): Promise<void> {
  await (await pageAt(path)).write("page", reportData(inspection));
}

function reportData({ snapshot, step, parameters, tensors, objects }: Inspection): ReportData {
  const files = new Numbering<ReportFile>();
  const cuts = new Numbering<PackedCut>();
  const described = tensors.map(({ name, value, role, sha256 }) => {
    const cut: number[] = [];
    for (const { file = "", offset, size } of shardsOf(value, snapshot.origin))
      cut.push(files.numberOf(file, describeFile), ...offset, ...size);
    return {
      name: printable(name),
      dtype: value.dtype,
      shape: value.shape,
      bytes: value.byteLength,
      group: role?.kind ?? "other",
      cut: cuts.numberOf(cut.join(), () => cut),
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
    files: files.items,
    cuts: cuts.items,
  };
}

function describeFile(name: string): ReportFile {
  const match = RANK.exec(name);
  return { name: printable(name), rank: match ? Number(match[1] ?? match[2]) : undefined };
}

function shortened(text: string): string {
  return printable(text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text);
}

/** Numbers things in the order that their keys are first met. */
class Numbering<T> {
  readonly items: T[] = [];
  readonly #numbers = new Map<string, number>();

  numberOf(key: string, make: (key: string) => T): number {
    const number = this.#numbers.get(key) ?? this.items.push(make(key)) - 1;
    this.#numbers.set(key, number);
    return number;
  }
}
