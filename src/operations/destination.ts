// Decides whether a destination may be written.
import { posix } from "node:path";
import type { Plan } from "../engine/plan.ts";
import { RestitchError } from "../errors.ts";
import type { Listing } from "../formats/reader.ts";
import { CHECKPOINT_FILES } from "../formats/registry.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import type { Output } from "../formats/writer.ts";
import { isModelFile } from "../models/model-files.ts";
import { underlying } from "../storage/overlay.ts";
import { Place } from "../storage/place.ts";
import { assertNotReadOnly } from "../storage/read-only.ts";
import { isStagingName } from "../storage/staging/staging.ts";
import { rootOf } from "../tensor/source.ts";

export async function canonical({ storage, path }: Place): Promise<Place> {
  return new Place(storage, await storage.canonical(path));
}

function contains(outer: Place, inner: Place): boolean {
  // Some object stores take `a//b` and `a/./b` for `a/b`.
  const parts = (place: Place): string => posix.normalize(`${place.path.replaceAll("\\", "/")}/`);
  return outer.storage === inner.storage && parts(inner).startsWith(parts(outer));
}

/** Whether a file that the plan reads from `sources` really lies in `real`, as it can through a link. */
async function readsFrom(real: Place, plan: Plan, sources: readonly Place[]): Promise<boolean> {
  const paths = new Set<string>();
  for (const { pieces } of plan.flatMap(({ covers }) => [...covers.values()])) {
    for (const { source } of pieces) {
      const root = rootOf(source);
      if ("bytes" in root) paths.add(root.bytes.name);
    }
  }
  for (const path of paths) {
    const file = new Place(real.storage, path);
    if (sources.some((source) => contains(source, file)) && contains(real, await canonical(file))) return true;
  }
  return false;
}

async function visibleIn(folder: Place): Promise<Listing> {
  return new Map([...(await folder.list())].filter(([name]) => !isStagingName(name)));
}

/** Throws unless writing `destination` can lose nothing but what `overwrite` gives up. */
export async function assertWritable(
  destination: Place,
  output: Output,
  plan: Plan,
  sources: readonly Place[],
  overwrite: boolean,
  alsoReplaces: readonly string[] = [],
): Promise<void> {
  await assertNotReadOnly(destination);
  const file = destination.path;
  const [real, ...realSources] = await Promise.all([destination, ...sources.flatMap(underlying)].map(canonical));
  if (realSources.some((source) => contains(real, source))) {
    throw new RestitchError("invalid", "the destination is the source, or contains it", {
      file,
      hint: "Write somewhere else",
    });
  }
  const info = await destination.stat();
  if (!info) return;
  if ((info.kind === "file") !== (output.kind === "file")) {
    throw new RestitchError(
      "exists",
      `it is a ${info.kind}, and this format is written as a ${info.kind === "file" ? "folder" : "file"}`,
      { file },
    );
  }
  const listing = info.kind === "folder" ? await visibleIn(destination) : undefined;
  if (listing?.size === 0) return;
  if (!overwrite)
    throw new RestitchError("exists", "it already exists", { file, hint: "Pass --overwrite to replace it" });
  const checkpoint = await Promise.all(underlying(sources[sources.length - 1]).map(canonical));
  const isPart =
    checkpoint.some((part) => contains(part, real)) && (output.kind === "file" || real.name === "extra_state");
  if (isPart || (await readsFrom(real, plan, sources.flatMap(underlying)))) {
    throw new RestitchError("invalid", "the destination is a part of the source", {
      file,
      hint: "Write somewhere else",
    });
  }
  if (!listing) return;

  const refuse = (folder: Place, stranger: string): RestitchError =>
    new RestitchError(
      "exists",
      `it holds ${JSON.stringify(stranger)}, which is no part of a checkpoint, so it will not be replaced`,
      {
        file: folder.path,
        hint: "Write somewhere else, or remove the folder yourself",
      },
    );
  let replaced = destination;
  if (output.kind === "run") {
    if (
      !listing.has(output.tracker.name) &&
      !listing.has(output.step) &&
      (await readRunFolder(destination, listing)).steps.size === 0
    )
      throw refuse(destination, [...listing.keys()][0]);
    if (!listing.has(output.step)) return;
    replaced = destination.child(output.step);
  }
  const written = new Set([...plan.map(({ name }) => name), ...alsoReplaces].map((name) => name.split("/")[0]));
  const isOurs = (name: string): boolean =>
    written.has(name) || isStagingName(name) || isModelFile(name) || CHECKPOINT_FILES.some((it) => it.test(name));
  const stranger = [...(await replaced.list()).keys()].find((name) => !isOurs(name));
  if (stranger !== undefined) throw refuse(replaced, stranger);
}
