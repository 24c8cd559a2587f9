import type { PyValue } from "../../encodings/pickle/values.ts";
import { type ReadOptions as Reading, readBuffer } from "../../engine/read.ts";
import { RestitchError } from "../../errors.ts";
import { locateSource } from "../../formats/locate-source.ts";
import type { ReadOptions } from "../../formats/reader.ts";
import { type AxisRange, sliceAsPython } from "../../operations/lazy-tensor.ts";
import { statistics } from "../../operations/statistics.ts";
import { openCheckpoint } from "../../runs/choose-step.ts";
import { assertChecksPass, checksOf } from "../../state/checks.ts";
import { isTensorEntry } from "../../state/entry.ts";
import { findValue } from "../../state/find.ts";
import { matching } from "../../state/patterns.ts";
import { repr } from "../../state/repr.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { flatten } from "../../state/tree.ts";
import { formatShape, rowMajorStrides, volume } from "../../tensor/box.ts";
import { elementReader, nestedElements } from "../../tensor/elements.ts";
import { Tensor } from "../../tensor/tensor.ts";
import type { CommonFlags } from "../arguments.ts";
import { describeObject, printJson } from "../json.ts";
import { print, printable, table, warn } from "../output.ts";
import { formatNumber, tensorText } from "../tensor-text.ts";

interface Flags extends CommonFlags, ReadOptions {
  stats?: boolean;
}

const MAX_JSON_ELEMENTS = 2 ** 22;

export async function run(path: string, given: string[], flags: Flags): Promise<void> {
  const { iteration, raw, check, stats } = flags;
  const snapshot = await openCheckpoint(await locateSource(path), { iteration, raw, check });
  const reading = { origin: snapshot.origin, checkShare: check ? 1 : Number.POSITIVE_INFINITY };
  const requests = given.flatMap((request) => expand(snapshot, request, stats));
  const values = new Map(requests.map((request) => [request, resolve(snapshot, request)]));
  warn(snapshot.warnings);
  const isShown = ({ name }: { name: string }): boolean =>
    requests.some((request) => request === name || request.startsWith(`${name}[`) || name.startsWith(`${request}.`));
  await assertChecksPass(checksOf(snapshot.checks, snapshot.entries.filter(isShown)), reading);
  const results = new Map<string, unknown>();
  for (const [request, value] of values) {
    if (flags.json) results.set(request, await asJson(request, value, stats, reading));
    else print(await asText(request, value, stats, reading));
  }
  if (flags.json) printJson(results);
}

/** A pattern stands for the names that match it, and with `stats` a group stands for its tensors. */
function expand({ entries, origin }: Snapshot, request: string, stats: boolean | undefined): string[] {
  if (entries.some(({ name }) => name === request)) return [request];
  const group = entries.filter(({ name }) => name.startsWith(`${request}.`));
  const tensors = group.filter(isTensorEntry);
  if (group.length > 0) return stats && tensors.length > 0 ? tensors.map(({ name }) => name) : [request];
  // Brackets at the end are a slice.
  const [, pattern, slice = ""] = /^(.*?)(\[[-\d\s:,]*\])?$/s.exec(request) as RegExpExecArray;
  if (!/[*?[{]/.test(pattern) || entries.some(({ name }) => pattern === name || pattern.startsWith(`${name}.`)))
    return [request];
  return matching(entries, [pattern], origin).map(({ name }) => name + slice);
}

function resolve(snapshot: Snapshot, request: string): PyValue {
  // A name may itself end in brackets.
  const [, name, ranges] =
    (!snapshot.entries.some((entry) => entry.name === request) && /^(.*)\[([^[\]]*)\]$/s.exec(request)) || [];
  if (name === undefined) return findValue(snapshot, request);
  const value = findValue(snapshot, name);
  if (!(value instanceof Tensor))
    throw new RestitchError("invalid", "it is not a tensor, so it cannot be sliced", { tensor: name });
  return sliceAsPython(value, ranges.split(",").map(parseRange), name);
}

function parseRange(text: string): AxisRange {
  const [, start, colon, end] = /^\s*(-?\d+)?\s*(:)?\s*(-?\d+)?\s*$/.exec(text) ?? [];
  if (colon) return [start === undefined ? undefined : Number(start), end === undefined ? undefined : Number(end)];
  if (start !== undefined && end === undefined) return Number(start);
  throw new RestitchError("invalid", `${JSON.stringify(text)} is not an index or a range`, {
    hint: "Write it as in [2], [0:4] or [:, -8:]",
  });
}

async function asJson(name: string, value: PyValue, stats: boolean | undefined, reading: Reading): Promise<unknown> {
  if (!(value instanceof Tensor)) return describeObject(value);
  const { dtype, shape } = value;
  if (stats) return { dtype, shape, stats: await statistics({ name, tensor: value }, reading) };
  // An empty tensor still prints a list for each of its rows.
  const count = volume(shape.includes(0) ? shape.slice(0, shape.indexOf(0)) : shape);
  if (count > MAX_JSON_ELEMENTS) {
    throw new RestitchError("invalid", `${count} values are too many to print`, {
      tensor: name,
      hint: "Take a slice, or use --stats",
    });
  }
  const at = elementReader(dtype, new Uint8Array(await readBuffer(name, value, reading)));
  return { dtype, shape, values: nestedElements(shape, rowMajorStrides(shape), at) };
}

async function asText(name: string, value: PyValue, stats: boolean | undefined, reading: Reading): Promise<string[]> {
  if (!(value instanceof Tensor)) return table(flatten(value, [name]).map((entry) => [entry.name, repr(entry.value)]));
  const heading = `${printable(name)}  ${value.dtype}  ${formatShape(value.shape)}`;
  if (!stats) return [heading, await tensorText(name, value, reading)];
  const figures = Object.entries(await statistics({ name, tensor: value }, reading));
  return [heading, ...table(figures.map(([label, figure]) => [`  ${label}`, formatNumber(figure)]))];
}
