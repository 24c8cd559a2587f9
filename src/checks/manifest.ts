// A manifest holds the SHA-256 of every other file in the folder.
import { bytesAsTensor, type Slot } from "../engine/plan.ts";
import { hashTensors } from "../engine/read.ts";
import { RestitchError } from "../errors.ts";
import { isJsonObject, type JsonObject, readJsonObject } from "../storage/json.ts";
import type { Place } from "../storage/place.ts";
import { SMALL_BYTES, type Subject } from "./check.ts";
import type { Findings } from "./findings.ts";

export async function checkManifest({ snapshot, place, cost, reading }: Subject, findings: Findings): Promise<void> {
  const { manifest, index } = snapshot.evidence ?? {};
  const files = manifest === undefined ? {} : await readHashes(place.child(manifest), findings);
  if (index !== undefined && !(index in files))
    findings.unchecked.add(`${index} has no checksum, so a changed name in it goes unnoticed`);
  const slots: (Slot & { recorded: unknown })[] = [];
  for (const [name, recorded] of Object.entries(files)) {
    const file = place.child(name);
    const info = await file.stat();
    if (!info)
      findings.add({ kind: "unreadable", reason: `${manifest} lists this file, and it is missing`, file: file.path });
    else if (cost === "all-data" || info.size <= SMALL_BYTES)
      slots.push({ name: file.path, tensor: bytesAsTensor(await file.open(info)), recorded });
  }
  if (slots.length === 0) return;
  for (const [at, digest] of (await hashTensors(slots, reading)).entries()) {
    const { name: file, recorded } = slots[at];
    if (digest === recorded) continue;
    const reason = `it fails its checksum in ${manifest} (SHA-256 ${digest.slice(0, 16)}…, recorded ${String(recorded).slice(0, 16)}…)`;
    findings.add({ kind: "checksum", reason, file, hint: "The file changed after it was saved; use another copy" });
  }
}

async function readHashes(manifest: Place, findings: Findings): Promise<JsonObject> {
  const { algorithm = "sha256", files } = await readJsonObject(manifest);
  if (!isJsonObject(files)) throw new RestitchError("damaged", "it has no list of files", { file: manifest.path });
  if (algorithm === "sha256") return files;
  findings.unchecked.add(`${manifest.name} uses ${JSON.stringify(algorithm)}, and only sha256 is known`);
  return {};
}
