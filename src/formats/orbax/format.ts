import { groupBy } from "../../collections.ts";
import type { Place } from "../../storage/place.ts";
import type { Format } from "../format.ts";
import type { RunLayout } from "../run-folder.ts";
import { isOrbaxFile, isOrbaxFolder, TREE_FILE, UNFINISHED } from "./files.ts";

/** A number, perhaps after a prefix. Prefixes that other trainers use have layouts of their own. */
const STEP_NAME = /^(?!(?:iter|step|global_step)_\d+$)(.+_)?(\d+)$/;

/** Old releases mark only the items of a step. */
async function isStep(folder: Place): Promise<boolean> {
  const listing = await folder.list();
  if (isOrbaxFolder(listing) || UNFINISHED.test(folder.name)) return true;
  const [first] = ["default", "state", "items", "params"].filter((name) => listing.get(name)?.kind === "folder");
  return first !== undefined && isOrbaxFolder(await folder.child(first).list());
}

/** Many folders have a number for a name, so the first or the last of them must prove to be Orbax's. */
const steps: RunLayout["steps"] = async (listing, run) => {
  if (isOrbaxFolder(listing)) return [];
  const named = [...listing].flatMap(([name, { kind }]) => {
    const [, prefix, digits] = (kind === "folder" && STEP_NAME.exec(name.replace(UNFINISHED, ""))) || [];
    return digits === undefined ? [] : [{ name, prefix, iteration: Number(digits) }];
  });
  const series: (typeof named)[] = [];
  for (const group of groupBy(named, ({ prefix }) => prefix).values()) {
    const ends = [...new Set([group[0], ...group.slice(-1)])];
    const proofs = await Promise.all(ends.map(({ name }) => isStep(run.child(name)).catch(() => false)));
    if (proofs.includes(true)) series.push(group);
  }
  if (series.length !== 1) return [];
  // A finished step sorts before what an earlier attempt at it left.
  return Array.from(
    groupBy(series[0], ({ iteration }) => iteration),
    ([iteration, [{ name }]]) => [iteration, name],
  );
};

/** JAX's checkpoints: a tree of zarr arrays, in an OCDBT database or in plain folders. */
export const orbax = {
  name: "orbax",
  owns: isOrbaxFile,
  indexes: [TREE_FILE],
  folder: {
    recognizes: isOrbaxFolder,
    read: async (folder, listing) => (await import("./read.ts")).readOrbax(folder, listing),
  },
  run: { steps },
  target: { transposedLinear: true, load: async () => (await import("./write.ts")).writeOrbax },
} as const satisfies Format;
