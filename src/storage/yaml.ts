import { type Document, isMap, isNode, isScalar, type LineCounter, parseDocument } from "yaml";
import { assertHeapLeft } from "../limits.ts";

/** The most that the parser's nodes take for each character. */
const HEAP_PER_CHARACTER = 500;

/** Faults are left in the document's `errors`. */
export function parseYaml(
  text: string,
  file: string,
  options: { lineCounter?: LineCounter; prettyErrors?: boolean; uniqueKeys?: boolean },
): Document {
  assertHeapLeft(text.length * HEAP_PER_CHARACTER, file);
  return parseDocument(text, options);
}

/**
 * Sets those of the dotted keys that the text has. All else stays as it is spelled: printed again, `1.0e-06` would
 * become `1e-6`, which Python reads as a string.
 */
export function withYamlValues(text: string, file: string, values: Record<string, unknown>): string {
  const document = parseYaml(text, file, { uniqueKeys: false });
  const edits = Object.entries(values).flatMap(([name, value]) => {
    const path = name.split(".");
    const parent = document.getIn(path.slice(0, -1));
    const pair = isMap(parent) ? parent.items.find(({ key }) => isScalar(key) && key.value === path.at(-1)) : undefined;
    const [start, end] = [pair?.key, pair?.value].map((node) => (isNode(node) ? node.range?.[1] : undefined));
    if (start === undefined || end === undefined || (isScalar(pair?.value) && pair.value.value === value)) return [];
    return [{ start, end: text.slice(0, end).trimEnd().length, value }];
  });
  return edits
    .sort((a, b) => b.start - a.start)
    .reduce(
      (edited, { start, end, value }) => `${edited.slice(0, start)}: ${JSON.stringify(value)}${edited.slice(end)}`,
      text,
    );
}
