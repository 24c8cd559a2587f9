// Edits to a config's text. Parsing and printing it again would turn `10000.0` into an integer.

import { CONFIG_FILE } from "../models/model-files.ts";
import { sideFileFolders } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { memoryBytes } from "../storage/bytes.ts";
import type { JsonObject } from "../storage/json.ts";
import { readText } from "../storage/place.ts";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;

/** Where each member called `key` lies, at any depth: the start of its key and of its value, and its end. */
function members(text: string, key: string): { start: number; value: number; end: number }[] {
  const tokens = [...text.matchAll(TOKEN)];
  const found = [];
  for (let at = 0; at < tokens.length; at++) {
    if (tokens[at][0] !== JSON.stringify(key) || tokens[at + 1]?.[0] !== ":") continue;
    const [start, value] = [tokens[at].index, tokens[at + 2].index];
    let depth = 0;
    for (at += 2; ; at++) {
      depth += Number(/^[{[]/.test(tokens[at][0])) - Number(/^[}\]]/.test(tokens[at][0]));
      if (depth === 0) break;
    }
    found.push({ start, value, end: tokens[at].index + tokens[at][0].length });
  }
  return found.reverse();
}

/** Removes `key` wherever it is. The text must be valid. */
export function withoutKey(text: string, key: string): string {
  return members(text, key).reduce((edited, { start, end }) => {
    const [before, after] = [edited.slice(0, start), edited.slice(end)];
    return /^\s*,/.test(after) ? before + after.replace(/^\s*,\s*/, "") : before.replace(/,?\s*$/, "") + after;
  }, text);
}

/** Sets `key` wherever it is, or else adds it at the top. The text must be valid. */
export function withKey(text: string, key: string, value: boolean | number): string {
  const found = members(text, key);
  return found.length > 0 ? withValue(text, found, value) : withAdded(text, key, value);
}

/** Sets `key` wherever it has the value `old`. */
export function withChangedValue(text: string, key: string, old: unknown, value: unknown): string {
  const found = members(text, key).filter((member) => text.slice(member.value, member.end) === JSON.stringify(old));
  return withValue(text, found, value);
}

/** Sets these in the outermost object alone. */
export function withTopKeys(original: string, values: JsonObject): string {
  return Object.entries(values).reduce((text, [key, value]) => {
    const depthAt = (end: number): number =>
      (text.slice(0, end).match(TOKEN) ?? []).reduce((sum, it) => sum + Number(it === "{") - Number(it === "}"), 0);
    const member = members(text, key).find(({ start }) => depthAt(start) === 1);
    return member ? withValue(text, [member], value) : withAdded(text, key, value);
  }, original);
}

function withValue(text: string, found: ReturnType<typeof members>, value: unknown): string {
  return found.reduce((edited, it) => edited.slice(0, it.value) + JSON.stringify(value) + edited.slice(it.end), text);
}

function withAdded(text: string, key: string, value: unknown): string {
  return text.replace(
    /\{(\s*)(?=")/,
    (_, space) => `{${space}${JSON.stringify(key)}: ${JSON.stringify(value)},${space}`,
  );
}

/** The snapshot with its config edited, if it has one. */
export async function withEditedConfig(snapshot: Snapshot, edit: (text: string) => string): Promise<Snapshot> {
  const config = snapshot.sideFiles.get(CONFIG_FILE);
  if (!config) return snapshot;
  const edited = memoryBytes(Buffer.from(edit(await readText(config))), config.name);
  const folder = sideFileFolders.get(config);
  if (folder) sideFileFolders.set(edited, folder);
  return { ...snapshot, sideFiles: new Map([...snapshot.sideFiles, [CONFIG_FILE, edited]]) };
}
