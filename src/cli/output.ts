// Results go to stdout; progress and messages go to stderr.
import prettyBytes from "pretty-bytes";
import { hideSecrets } from "../secrets.ts";

// Names come from files, and must not be able to steer the terminal. JSON reads these escapes back as they were.
const STEERING = /(?!\n)[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;

function defused(text: string): string {
  return text.replace(STEERING, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export function print(lines: string | readonly string[]): void {
  process.stdout.write(defused([lines].flat().join("\n")));
  // Node ignores a write to a file that a full disk cuts short. This second one then fails.
  process.stdout.write("\n");
}

export function say(text: string): void {
  process.stderr.write(`${defused(hideSecrets(text))}\n`);
}

export function warn(messages: readonly string[] = []): void {
  for (const message of messages) say(`warning: ${printable(message)}`);
}

/** `text` as it will be printed, and kept to one line. */
export function printable(text: string): string {
  return defused(text).replaceAll("\n", "\\n");
}

export const formatBytes: (bytes: number) => string = prettyBytes;

/** As in "34.9K" and "8.03B". */
export function formatCount(count: number): string {
  return prettyBytes(count, { space: false }).slice(0, -1).replace("k", "K").replace("G", "B");
}

/** To three digits, as in "0.0213" and "1.20e-7". A count stays whole. */
export function formatFigure(value: number | undefined): string {
  if (value === undefined || (Number.isInteger(value) && value < 1e12)) return String(value ?? "");
  return value < 1e-3 ? value.toExponential(2) : value.toPrecision(3);
}

export function plural(count: number, noun: string): string {
  return `${String(count).replace(/\B(?=(\d{3})+$)/g, ",")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Lines of aligned columns. Those listed in `right` align to the right. */
export function table(rows: readonly (readonly string[])[], right: readonly number[] = []): string[] {
  const cells = rows.map((row) => row.map(printable));
  const widths: number[] = [];
  for (const row of cells)
    for (const [column, cell] of row.entries()) widths[column] = Math.max(widths[column] ?? 0, cell.length);
  const pad = (cell: string, column: number): string =>
    right.includes(column) ? cell.padStart(widths[column]) : cell.padEnd(widths[column]);
  return cells.map((row) => row.map(pad).filter(Boolean).join("  ").trimEnd());
}
