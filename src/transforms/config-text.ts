// Edits to a config's text. Parsing and printing it again would turn `10000.0` into an integer.

import { CONFIG_FILE } from "../models/model-files.ts";
import { sideFileFolders } from "../state/side-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { memoryBytes } from "../storage/bytes.ts";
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
  if (found.length === 0) return text.replace(/\{(\s*)(?=")/, `{$1${JSON.stringify(key)}: ${value},$1`);
  return found.reduce((edited, member) => edited.slice(0, member.value) + value + edited.slice(member.end), text);
}

/** Sets `key` wherever it has the value `old`. */
export function withChangedValue(text: string, key: string, old: unknown, value: unknown): string {
  return members(text, key)
    .filter((member) => text.slice(member.value, member.end) === JSON.stringify(old))
    .reduce((edited, member) => edited.slice(0, member.value) + JSON.stringify(value) + edited.slice(member.end), text);
}

/** Sets `key` in the outermost object alone. */
export function withTopKey(text: string, key: string, value: unknown): string {
  const depthAt = (end: number): number =>
    (text.slice(0, end).match(TOKEN) ?? []).reduce((sum, it) => sum + Number(it === "{") - Number(it === "}"), 0);
  const member = members(text, key).find(({ start }) => depthAt(start) === 1);
  if (member) return text.slice(0, member.value) + JSON.stringify(value) + text.slice(member.end);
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
