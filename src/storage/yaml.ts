import { type Document, type LineCounter, parseDocument } from "yaml";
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
