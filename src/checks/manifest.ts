// Megatron's integrity.json: the SHA-256 of every other file in the folder.
import { bytesAsTensor, type Slot } from "../engine/plan.ts";
import { hashTensors, type ReadOptions } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { MANIFEST_FILE } from "../formats/megatron/files.ts";
import { isJsonObject, parseJsonObject } from "../storage/json.ts";
import type { Place } from "../storage/place.ts";
import type { Findings } from "./findings.ts";

/** Returns the paths of the files that it hashed, which are those of at most `maxBytes`. */
export async function checkManifest(
  folder: Place,
  findings: Findings,
  options: ReadOptions,
  maxBytes = Number.POSITIVE_INFINITY,
): Promise<Set<string>> {
  const manifest = folder.child(MANIFEST_FILE);
  if (!(await manifest.stat())) return new Set();
  const { algorithm = "sha256", files } = parseJsonObject(await manifest.readText(), manifest.path);
  if (!isJsonObject(files)) throw new RestitchError("damaged", "it has no list of files", { file: manifest.path });
  if (algorithm !== "sha256") {
    findings.unchecked.add(`${MANIFEST_FILE} uses ${JSON.stringify(algorithm)}, and only sha256 is known`);
    return new Set();
  }
  const slots: (Slot & { recorded: unknown })[] = [];
  for (const [name, recorded] of Object.entries(files)) {
    const file = folder.child(name);
    const info = await file.stat();
    if (info && info.size > maxBytes) continue;
    if (info) slots.push({ name: file.path, tensor: bytesAsTensor(await file.open(info)), recorded });
    else
      findings.add({
        kind: "unreadable",
        reason: `${MANIFEST_FILE} lists this file, and it is missing`,
        file: file.path,
      });
  }
  for (const [index, digest] of (await hashTensors(slots, options)).entries()) {
    const { name: file, recorded } = slots[index];
    if (digest === recorded) continue;
    const reason = `it fails its checksum in ${MANIFEST_FILE} (SHA-256 ${digest.slice(0, 16)}…, recorded ${String(recorded).slice(0, 16)}…)`;
    findings.add({ kind: "checksum", reason, file, hint: "The file changed after it was saved; use another copy" });
  }
  return new Set(slots.map(({ name }) => name));
}
