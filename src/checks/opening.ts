// Opens a checkpoint for a job to which damage is a result, and not a failure.

import { readDirectory } from "../encodings/zip/read.ts";
import { startsAsZip } from "../encodings/zip/records.ts";
import { RestitchError } from "../errors.ts";
import { openSnapshot } from "../formats/open.ts";
import type { ReadOptions } from "../formats/reader.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import { isModelFile } from "../models/model-files.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { wholeRange } from "../storage/bytes.ts";
import { Place } from "../storage/place.ts";

const PICKLE_START = 0x80;

/** The checkpoint, or the damage that keeps it from opening. A path that is no checkpoint at all is thrown. */
export async function openOrExplain(place: Place, options: ReadOptions): Promise<Snapshot | RestitchError> {
  try {
    return await openSnapshot(place, options);
  } catch (error) {
    if (!(error instanceof RestitchError)) throw error;
    if (await showsDamage(error, place, options)) return error;
    const lost = error.code === "not-found" && (await lostWeights(place));
    if (lost) return lost;
    throw error;
  }
}

/** A model's folder in which nothing could be the weights, as an unfinished download leaves it. */
async function lostWeights(folder: Place): Promise<RestitchError | undefined> {
  const names = [...(await folder.listIfFolder()).keys()];
  const isSmallFile = (name: string): boolean => isModelFile(name) || /^\.|^LICENSE|\.md$/.test(name);
  const config = names.find((name) => /^(adapter_)?config\.json$/.test(name));
  if (!config || !names.every(isSmallFile)) return undefined;
  const file = folder.child(config.replace("config.json", "model.safetensors")).path;
  return new RestitchError("damaged", `the file is missing: the folder has ${config}, and no weights`, { file });
}

async function showsDamage({ code, file }: RestitchError, place: Place, { iteration }: ReadOptions): Promise<boolean> {
  if (code === "damaged") return true;
  const info = await place.stat();
  if (code === "unsupported") return info?.kind === "file" && hasLostItsHead(place);
  if (code !== "not-found" || info?.kind !== "folder") return false;
  const run = await readRunFolder(place);
  if (iteration !== undefined) return run.steps.has(iteration);
  if (run.tracker || (file !== undefined && !(await new Place(place.storage, file).stat()))) return true;
  const { steps } = await readRunFolder(place.parent, new Map([[place.name, info]]));
  return steps.size > 0;
}

/** Whether a file's name or its end shows a format that its first bytes do not. A crash leaves zeros there. */
async function hasLostItsHead(file: Place): Promise<boolean> {
  const bytes = await file.open();
  const head = Buffer.alloc(Math.min(bytes.size, 9));
  await bytes.read(head, 0);
  if (file.name.endsWith(".safetensors")) return head[8] !== 0x7b || head.readUInt32LE(4) !== 0;
  if (/\.(pt|pth|bin|ckpt)$/.test(file.name) && head.every((byte) => byte === 0)) return true;
  if (/^extra_state_.*\.pt$/.test(file.name) && !startsAsZip(head) && head[0] !== PICKLE_START) return true;
  const records = startsAsZip(head) ? [] : await readDirectory(wholeRange(bytes)).catch(() => []);
  return records.some(({ name }) => name.endsWith("/data.pkl"));
}
