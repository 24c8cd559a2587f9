// Where imports are kept, and how a complete one is told from the remains of another.
import fs from "node:fs";
import path from "node:path";
import { lastChange } from "../../engine/fingerprint.ts";
import { type OutputFile, type Plan, textFile, totalLength } from "../../engine/plan.ts";
import type { Output } from "../../formats/writer.ts";
import { canCreateBeside } from "../../storage/access.ts";
import { userCacheFolder } from "../../storage/hub/settings.ts";
import { localStorage } from "../../storage/local.ts";
import { Place } from "../../storage/place.ts";
import type { StagedFile } from "../../storage/staging/files.ts";
import { stagingFoldersAround } from "../../storage/staging/leftovers.ts";
import { readJson } from "../../storage/staging/owners.ts";
import { isAhead } from "../destination.ts";

const RECORD_FILE = ".import.json";
const MAX_LABEL_LENGTH = 60;

/** Lies beside the weights, and appears in the same step as they do. */
export interface ImportRecord {
  readonly version: 1;
  readonly key: string;
  readonly source: string;
  readonly files: readonly StagedFile[];
}

function cacheFolder(): string {
  return path.resolve(process.env.RESTITCH_CACHE || path.join(userCacheFolder(), "restitch"), "imports");
}

function labelOf(name: string): string {
  const label = name.replace(/^\w+:\/\/|@[0-9a-f]{40}/g, "").replace(/[^\w.-]+/g, "--");
  return label.slice(-MAX_LABEL_LENGTH).replace(/^[.-]+/, "");
}

export function cacheEntry(source: string, key: string): Place {
  return new Place(localStorage, path.join(cacheFolder(), `${labelOf(source)}-${key}`));
}

/** Beside the destination where that can be, so that every machine that sees the one sees the other. */
export function lockFor(destination: Place): string {
  return canCreateBeside(destination)
    ? destination.parent.child(`.${destination.name}.lock`).path
    : path.join(cacheFolder(), `.${labelOf(destination.path)}.lock`);
}

/** Whether a lock or a staging folder is there, which this process could clear if its owner is dead. */
export async function hasRemains(destination: Place): Promise<boolean> {
  if (!canCreateBeside(destination)) return false;
  return fs.existsSync(lockFor(destination)) || (await stagingFoldersAround(destination)).length > 0;
}

export function recordFile(key: string, source: string, written: readonly OutputFile[]): OutputFile {
  const files = written.map(({ name, segments }) => ({ name, size: totalLength(segments) }));
  return textFile(RECORD_FILE, JSON.stringify({ version: 1, key, source, files } satisfies ImportRecord));
}

function contentFolder(destination: Place, output: Output): Place {
  return output.kind === "run" ? destination.child(output.step) : destination;
}

export async function readRecord(destination: Place, output: Output): Promise<ImportRecord | undefined> {
  const record = await readJson<ImportRecord>(contentFolder(destination, output).child(RECORD_FILE));
  const isSound =
    record?.version === 1 && Array.isArray(record.files) && record.files.every((it) => typeof it?.name === "string");
  return isSound ? record : undefined;
}

/** Whether `files` are all at the destination at their full size, and a run's tracker has reached them. */
export async function isComplete(destination: Place, output: Output, files: readonly StagedFile[]): Promise<boolean> {
  if (output.kind === "file") return (await destination.stat())?.size === files[0].size;
  const folder = contentFolder(destination, output);
  for (const { name, size } of files) if ((await folder.child(name).stat())?.size !== size) return false;
  if (output.kind !== "run") return true;
  const tracker = destination.child(output.tracker.name);
  const text = (await tracker.stat())?.kind === "file" ? await tracker.readText() : "";
  return text === output.tracker.text || isAhead(text, output.tracker.text);
}

/** Whether a local source was written after the import, though it has the size and modification time that it had. */
export async function isOutdated(destination: Place, output: Output, plan: Plan): Promise<boolean> {
  if (destination.storage !== localStorage) return false;
  const file = output.kind === "file" ? destination : contentFolder(destination, output).child(RECORD_FILE);
  return lastChange(plan) > (fs.statSync(file.path, { throwIfNoEntry: false })?.ctimeMs ?? Number.POSITIVE_INFINITY);
}
