import { findingAsError } from "../checks/findings.ts";
import { verifyPlace } from "../checks/verify.ts";
import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import { copiedFile, planBytes, planFiles } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import { INDEX_FILE } from "../formats/dcp/index-file.ts";
import { isDcpDataFile } from "../formats/dcp/read.ts";
import { locateSource } from "../formats/locate-source.ts";
import { MANIFEST_FILE, METADATA_FILE } from "../formats/megatron/files.ts";
import { openCheckpoint } from "../runs/choose-step.ts";
import { memoryBytes } from "../storage/bytes.ts";
import { Place } from "../storage/place.ts";
import { listedFiles, READ_ONLY } from "../storage/read-only.ts";
import { isStagingName } from "../storage/staging/staging.ts";
import { filesUnder } from "../storage/walk.ts";
import type { ByteSource } from "../tensor/source.ts";
import { commitPlan } from "./commit.ts";
import { indexFromSibling, MISMATCH_HINT } from "./repair/index-from-sibling.ts";

/** Options of {@link repair}. */
export interface RepairOptions extends Resources {
  /** Another step of the same run, whose index is intact. */
  indexFrom: string;
  /** Replace an existing destination, once the new one is complete. */
  overwrite?: boolean;
  /** Whether to wait until the output is on disk. The default is true. */
  sync?: boolean;
  /** Stops the repair, and leaves the destination as it was. */
  signal?: AbortSignal;
  /** Called as bytes are checked, and again as they are written. */
  onProgress?: (progress: Progress) => void;
}

/** What {@link repair} wrote. */
export interface RepairResult {
  /** How many stored items the new index lists. */
  readonly items: number;
  /** The size of the new folder. */
  readonly bytes: number;
  /** What else the user should know. */
  readonly warnings: readonly string[];
}

/**
 * Rebuilds the lost index of a DCP folder from that of a sibling step, into a new folder. It writes nothing unless the
 * result passes {@link verify}, and changes neither the source nor the sibling.
 *
 * @example
 * ```ts
 * await repair("run/iter_0000200", "rescued", { indexFrom: "run/iter_0000100" });
 * ```
 */
export async function repair(source: string, destination: string, options: RepairOptions): Promise<RepairResult> {
  const { overwrite = false, sync = true, signal, memory, threads, onProgress } = options;
  const [folder, target, given] = await Promise.all(
    [source, destination, options.indexFrom ?? ""].map((path) => locateSource(path)),
  );
  const files = await dataFolder(folder);
  const sibling = await folderWithIndex(given);
  const { index, items } = await indexFromSibling(folder, await sibling.child(INDEX_FILE).open());

  const warnings = files.delete(MANIFEST_FILE)
    ? [`${MANIFEST_FILE} was left out, since it holds the lost index's hash`]
    : [];
  // Megatron writes this after the index, and the same at every step.
  const backend = sibling.child(METADATA_FILE);
  if (!files.has(METADATA_FILE) && (await backend.stat())) files.set(METADATA_FILE, await backend.open());
  files.set(INDEX_FILE, memoryBytes(index, folder.child(INDEX_FILE).path));
  for (const name of (await filesUnder(sibling)).keys()) {
    if (!files.has(name) && !isDcpDataFile(name) && name !== MANIFEST_FILE)
      warnings.push(`the sibling has ${name}, and this step does not`);
  }

  const output = { kind: "folder", files: Array.from(files, ([name, bytes]) => copiedFile(name, bytes)) } as const;
  const plan = planFiles(output.files);
  const running = { signal, memory, threads, onProgress };
  // A destination that cannot be used is refused before this long check.
  const beforeWriting = async (): Promise<void> => {
    const verified = await verifyPlace(folderOfFiles(folder.path, files), { ...running, values: false });
    if (!verified.ok) throw findingAsError({ ...verified.findings[0], hint: undefined }, MISMATCH_HINT);
    warnings.push(...verified.warnings);
  };
  await commitPlan(target, output, plan, [sibling, folder], { ...running, overwrite, sync, beforeWriting });
  return { items, bytes: planBytes(plan), warnings };
}

/** A read-only folder at `root` that holds these files, so that a checkpoint can be checked before it exists. */
function folderOfFiles(root: string, files: ReadonlyMap<string, ByteSource>): Place {
  const open = (path: string): ByteSource => files.get(path.slice(root.length + 1)) as ByteSource;
  return new Place({ ...READ_ONLY, ...listedFiles(root, files), open, canonical: async (path) => path }, root);
}

/** All that the folder holds, but for any remains of its index. */
async function dataFolder(folder: Place): Promise<Map<string, ByteSource>> {
  const info = await folder.stat();
  if (!info) throw new RestitchError("not-found", "no such folder", { file: folder.path });
  const found = info.kind === "folder" ? [...(await filesUnder(folder))] : [];
  if (!found.some(([name]) => isDcpDataFile(name) && !name.includes("/"))) {
    const hint = "Give the folder of the step whose index is lost";
    throw new RestitchError("invalid", "it holds no .distcp files", { file: folder.path, hint });
  }
  const kept = found.filter(([name]) => !name.startsWith(INDEX_FILE) && !isStagingName(name));
  return new Map(
    await Promise.all(kept.map(async ([name, file]) => [name, await folder.child(name).open(file)] as const)),
  );
}

async function folderWithIndex(given: Place): Promise<Place> {
  if (given.name === INDEX_FILE) return given.parent;
  if (await given.child(INDEX_FILE).stat()) return given;
  const step = new Place(given.storage, (await openCheckpoint(given, { raw: true })).origin);
  if (await step.child(INDEX_FILE).stat()) return step;
  throw new RestitchError("invalid", `it has no ${INDEX_FILE} to go by`, { file: given.path, hint: MISMATCH_HINT });
}
