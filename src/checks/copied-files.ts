// Data files that were copied in from another step of the run. Adam's moments change at every step, so where some pieces
// of one are the same in two steps and others are not, one of the two is mixed. File times only tell which.
import { mapConcurrently } from "../concurrency.ts";
import { shiftCrc } from "../engine/crc-combine.ts";
import { openContainers } from "../engine/unpack.ts";
import { RestitchError } from "../errors.ts";
import { isDcpDataFile } from "../formats/dcp/read.ts";
import { mixedSteps } from "../formats/mixed-steps.ts";
import { openSnapshot } from "../formats/open.ts";
import type { Listing } from "../formats/reader.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import { isTensorEntry, type TensorEntry } from "../state/entry.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { readRange } from "../storage/bytes.ts";
import type { Place } from "../storage/place.ts";
import { type Piece, piecesIn } from "../tensor/tensor.ts";
import type { Findings } from "./findings.ts";
import { contentOf, fileOf } from "./pieces.ts";

/** How many steps to each side are looked at. */
const REACH = 2;
const SAMPLE_BYTES = 1024;

/** A file with no known time is neither earlier nor later than any other. */
const timeOf = (listing: Listing, name: string): number => listing.get(name)?.modified ?? Number.NaN;

function momentsOf({ entries }: Snapshot): TensorEntry[] {
  return entries
    .filter(isTensorEntry)
    .filter(({ role }) => role?.kind === "optimizer" && /^exp_avg/.test(role.state ?? ""));
}

/** A piece that no gradient has reached is all zeros at every step, and so has nothing to tell. */
function nonZeroCrc(piece: Piece | undefined): number | undefined {
  const content = piece && contentOf(piece);
  if (content?.kind !== "stored") return undefined;
  return content.crc === ~shiftCrc(~0, content.length) >>> 0 ? undefined : content.crc;
}

async function lookAlike(a: Place, b: Place): Promise<boolean> {
  const [one, other] = [await a.open(), await b.open()];
  const length = Math.min(SAMPLE_BYTES, one.size);
  for (const position of [one.size - length, Math.floor((one.size - length) / 2)]) {
    if (!(await readRange(one, position, length)).equals(await readRange(other, position, length))) return false;
  }
  return true;
}

/** The files whose part of a moment is as in the sibling while the rest has changed, each with that moment's name. */
async function unchangedFiles(moments: readonly TensorEntry[], sibling: Snapshot): Promise<Map<string, string>> {
  const others = new Map(momentsOf(sibling).map(({ name, value }) => [name, value]));
  await openContainers([...moments.map(({ value }) => value), ...others.values()]);
  const [still, moved] = [new Map<string, string>(), new Set<string>()];
  for (const { name, value } of moments) {
    const same = others.get(name);
    const theirs = same ? piecesIn(same) : [];
    const compared = piecesIn(value).flatMap((piece, index) => {
      const [own, other] = [piece, theirs[index]].map(nonZeroCrc);
      return own === undefined || other === undefined ? [] : { file: fileOf(piece)?.name ?? "", isSame: own === other };
    });
    const hasMoved = compared.some(({ isSame }) => !isSame);
    for (const { file, isSame } of compared) {
      if (!isSame) moved.add(file);
      else if (hasMoved) still.set(file, name);
    }
  }
  return new Map([...still].filter(([file]) => !moved.has(file)));
}

/** It reads nothing unless a data file is as new as the index, which a save writes last. */
export async function findCopiedFiles(snapshot: Snapshot, folder: Place, findings: Findings): Promise<void> {
  const index = snapshot.evidence?.index;
  const moments = snapshot.iteration === undefined ? [] : momentsOf(snapshot);
  if (index === undefined || moments.length === 0) return;
  const listing = await folder.list();
  const data = [...listing.keys()].filter(isDcpDataFile);
  const late = data.filter((name) => timeOf(listing, name) >= timeOf(listing, index));
  if (late.length === 0) return;
  const steps = [
    ...(await readRunFolder(folder.parent, await folder.parent.list().catch(() => new Map()))).steps.values(),
  ];
  const at = steps.indexOf(folder.name);
  const near = steps.filter((_, index) => at >= 0 && index !== at && Math.abs(index - at) <= REACH);
  for (const sibling of near.map((name) => folder.parent.child(name))) {
    try {
      const theirs = await sibling.list();
      const isAlike = await mapConcurrently(
        late,
        async (name) =>
          theirs.get(name)?.size === listing.get(name)?.size &&
          timeOf(theirs, name) < timeOf(listing, name) &&
          lookAlike(folder.child(name), sibling.child(name)),
      );
      const suspects = new Set(late.filter((_, index) => isAlike[index]));
      if (suspects.size === 0) continue;
      const unchanged = await unchangedFiles(moments, await openSnapshot(sibling));
      const rest = data.filter((name) => !suspects.has(name));
      const lastOfRest = rest.reduce((last, name) => Math.max(last, timeOf(listing, name)), 0);
      for (const name of suspects) {
        const file = folder.child(name).path;
        const tensor = unchanged.get(file);
        if (tensor === undefined) continue;
        const evidence = `this file holds the same optimizer state as in ${sibling.name}, and others have moved on`;
        const error = mixedSteps(evidence, { file, tensor });
        if (timeOf(listing, name) >= lastOfRest) findings.addError("mixed-steps", error);
        else findings.warnings.add(`either this step or ${sibling.name} holds data files of the other`);
      }
    } catch (error) {
      // A sibling may be damaged, or be removed meanwhile. That is no fault of this step's.
      if (!(error instanceof RestitchError)) throw error;
    }
  }
}
