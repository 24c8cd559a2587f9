import { locateSource } from "../../formats/locate-source.ts";
import type { ReadOptions } from "../../formats/reader.ts";
import { type Inspection, inspect, shardsOf } from "../../operations/inspect.ts";
import { openCheckpoint } from "../../runs/choose-step.ts";
import type { Entry, TensorEntry } from "../../state/entry.ts";
import { repr } from "../../state/repr.ts";
import { formatBox, formatShape } from "../../tensor/box.ts";
import type { CommonFlags } from "../arguments.ts";
import { fold } from "../fold.ts";
import { describeObject, printJson } from "../json.ts";
import { formatBytes, formatCount, plural, print, printable, table, warn } from "../output.ts";
import { withProgress } from "../progress.ts";

interface Flags extends CommonFlags, ReadOptions {
  hash?: boolean;
  shards?: boolean;
  html?: string;
}

const MAX_OBJECT_LINES = 24;
const MAX_VALUE_WIDTH = 72;
const GROUPS = { weight: "weights", optimizer: "optimizer", other: "other" };

export async function run(path: string, patterns: string[], flags: Flags): Promise<void> {
  const { iteration, raw, check, hash } = flags;
  const snapshot = await openCheckpoint(await locateSource(path), { iteration, raw, check });
  const checkShare = check ? 1 : Number.POSITIVE_INFINITY;
  const inspection = await withProgress((onProgress) => inspect(snapshot, patterns, { hash, checkShare, onProgress }));
  warn(snapshot.warnings);
  if (flags.html !== undefined) await (await import("../report.ts")).writeReport(inspection, flags.html);
  if (flags.json) printJson(asJson(inspection, flags));
  else print(asText(inspection, flags, patterns.length > 0));
}

/** Nested keys can join to the same name; later ones are numbered, so that none is hidden. */
function byName<T extends Entry>(entries: readonly T[], describe: (entry: T) => unknown): Map<string, unknown> {
  const result = new Map<string, unknown>();
  for (const entry of entries) {
    let key = entry.name;
    for (let repeat = 2; result.has(key); repeat++) key = `${entry.name}#${repeat}`;
    result.set(key, describe(entry));
  }
  return result;
}

function asJson({ snapshot, step, parameters, tensors, objects }: Inspection, flags: Flags): unknown {
  return {
    format: snapshot.format,
    path: snapshot.origin,
    step: step ?? null,
    ranks: snapshot.ranks ?? null,
    parameters,
    bytes: bytesOf(tensors),
    tensors: byName(tensors, ({ value, sha256 }) => ({
      dtype: value.dtype,
      shape: value.shape,
      sha256,
      shards: flags.shards ? shardsOf(value, snapshot.origin) : undefined,
    })),
    objects: byName(objects, ({ value }) => describeObject(value)),
    files: [...snapshot.sideFiles.keys()],
  };
}

function bytesOf(tensors: readonly TensorEntry[]): number {
  return tensors.reduce((sum, { value }) => sum + value.byteLength, 0);
}

function asText(inspection: Inspection, flags: Flags, selected: boolean): string[] {
  const sections = [summary(inspection), tensorLines(inspection, flags, selected), objectLines(inspection, selected)];
  return sections.filter((lines) => lines.length > 0).flatMap((lines, index) => (index === 0 ? lines : ["", ...lines]));
}

function summary({ snapshot, step, parameters, tensors, objects }: Inspection): string[] {
  const facts = [
    snapshot.format,
    step === "release" ? step : step !== undefined && `step ${step}`,
    snapshot.ranks !== undefined && plural(snapshot.ranks, "rank"),
    parameters > 0 && `${formatCount(parameters)} parameters`,
    formatBytes(bytesOf(tensors)),
  ];
  const groups = Object.entries(GROUPS).flatMap(([kind, label]) => {
    const members = tensors.filter(({ role }) => role?.kind === kind);
    const dtypes = [...new Set(members.map(({ value }) => value.dtype))];
    const described = dtypes.length > 4 ? plural(dtypes.length, "dtype") : dtypes.join(", ");
    return members.length === 0
      ? []
      : [[label, formatBytes(bytesOf(members)), plural(members.length, "tensor"), described]];
  });
  const sideFiles = Array.from(snapshot.sideFiles.keys(), (name) => ({ name }));
  const files = fold(sideFiles).map(({ name }) => name);
  const rest = [
    objects.length > 0 && plural(objects.length, "object"),
    files.length > 0 && `with ${files.join(", ")}`,
  ].filter(Boolean);
  const details = [...table(groups, [1, 2]), ...(rest.length > 0 ? [printable(rest.join("; "))] : [])];
  return [printable(snapshot.origin), facts.filter(Boolean).join(", "), ...details.map((line) => `  ${line}`)];
}

function tensorLines({ snapshot, tensors }: Inspection, { hash, shards }: Flags, selected: boolean): string[] {
  const folds =
    hash || shards || selected
      ? tensors.map((entry) => ({ name: entry.name, items: [entry] }))
      : fold(tensors, ({ value }) => `${value.dtype}${value.shape}`);
  const rows = folds.map(({ name, items }) => {
    const [{ value, sha256 }] = items;
    const repeats = items.length > 1 ? `x${items.length}` : "";
    const size = formatBytes(bytesOf(items));
    return [name || "(unnamed)", value.dtype, formatShape(value.shape), repeats, size, sha256 ?? ""];
  });
  return table(rows, [3, 4]).flatMap((line, index) => {
    const pieces = shards ? shardsOf(tensors[index].value, snapshot.origin) : [];
    return [line, ...table(pieces.map((shard) => [formatBox(shard), shard.file ?? ""])).map((piece) => `    ${piece}`)];
  });
}

function objectLines({ objects }: Inspection, selected: boolean): string[] {
  const described = objects.map(({ name, value }) => ({ name, text: repr(value) }));
  const rows = fold(described, ({ name, text }) => (selected ? name : text)).map(({ name, items: [{ text }] }) => [
    name || "(unnamed)",
    text.length > MAX_VALUE_WIDTH ? `${text.slice(0, MAX_VALUE_WIDTH - 3)}...` : text,
  ]);
  if (selected || rows.length <= MAX_OBJECT_LINES) return table(rows);
  const shallowFirst = rows
    .toSorted(([a], [b]) => a.split(".").length - b.split(".").length)
    .slice(0, MAX_OBJECT_LINES);
  return [
    ...table(rows.filter((row) => shallowFirst.includes(row))),
    `... and ${rows.length - MAX_OBJECT_LINES} more, which a pattern or --json lists`,
  ];
}
