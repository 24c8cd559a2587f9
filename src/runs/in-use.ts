// Which of the steps that are due for removal or replacement something else still needs.
import path from "node:path";
import { RestitchError } from "../errors.ts";
import { type RunFolder, readRunFolder } from "../formats/run-steps.ts";
import { readJsonObject } from "../storage/json.ts";
import { localStorage } from "../storage/local.ts";
import { isWriteProtected, linksUnder } from "../storage/local-tree.ts";
import type { Place } from "../storage/place.ts";
import { isStagingName } from "../storage/staging/staging.ts";

/** Why a step must stay whatever it holds. `kept` is the newest complete step. */
export async function whyReserved(run: RunFolder, step: Place, kept: Place): Promise<string | undefined> {
  const isStaged = (name: string): boolean => isStagingName(name) && name.startsWith(`.${step.name}.`);
  if ([...run.listing.keys()].some(isStaged)) return "it is being written";
  const real = await step.storage.canonical(step.path);
  if (path.relative(await step.storage.canonical(run.place.path), real) !== step.name) return "it is a link";
  if (step.storage === localStorage && isWriteProtected(step.path)) return "it is write-protected";
  return (await bestStepOf(kept)) === step.name ? "the Trainer names it as its best" : undefined;
}

/** transformers' Trainer loads its best step again when training ends. */
async function bestStepOf(step: Place): Promise<string | undefined> {
  const file = step.child("trainer_state.json");
  if (!(await file.stat())) return undefined;
  const best = (await readJsonObject(file)).best_model_checkpoint;
  return typeof best === "string" ? path.win32.basename(best) : undefined;
}

/** Of the steps named in `due`, those that a link leads into from anything that stays, each with that link. */
export async function linkedSteps(run: RunFolder, due: ReadonlySet<string>): Promise<Map<string, string>> {
  const links = await linksIn(run);
  const linked = new Map<string, string>();
  const stays = (name: string): boolean => !due.has(name) || linked.has(name);
  // A step that stays for a link may hold links of its own.
  for (let count = -1; count < linked.size; ) {
    count = linked.size;
    for (const [link, target] of links) {
      if (stays(topOf(link)) && !stays(topOf(target))) linked.set(topOf(target), link);
    }
  }
  return linked;
}

/** Throws if another step reads `step`, or its `file`, through a link, since it would silently change with it. */
export async function assertUnshared(step: Place, file = ""): Promise<void> {
  if (step.storage !== localStorage || !(await step.stat())) return;
  // A folder that cannot be listed is no run.
  const run = await readRunFolder(step.parent).catch(() => undefined);
  const steps = new Set(run?.steps.values());
  if (!run || !steps.delete(step.name) || steps.size === 0) return;
  const replaced = path.join(step.name, file, path.sep);
  const overlaps = (target: string): boolean => replaced.startsWith(target) || target.startsWith(replaced);
  const found = (await linksIn(run)).find(([link, target]) => steps.has(topOf(link)) && overlaps(target + path.sep));
  if (!found) return;
  throw new RestitchError("exists", `${found[0]} links to it, so it will not be replaced`, {
    file: path.join(step.path, file),
    hint: "Write somewhere else, or replace the links into it by copies",
  });
}

const topOf = (inside: string): string => inside.split(path.sep)[0];

/** Pairs of a link and a path that it needs, both relative to the run folder. */
async function linksIn({ place, listing, steps }: RunFolder): Promise<[string, string][]> {
  const { storage } = place;
  const root = await storage.canonical(place.path);
  const inside = (file: string): string => path.relative(root, file);
  const links: [string, string][] = [];
  for (const name of listing.keys()) {
    const real = await storage.canonical(place.child(name).path);
    if (inside(real) === name) continue;
    links.push([name, inside(real)]);
    // A step that was moved to another disk may still link back.
    if (storage !== localStorage || ![...steps.values()].includes(name)) continue;
    for (const [, needed] of linksUnder(real)) for (const file of needed) links.push([name, inside(file)]);
  }
  for (const [link, needed] of storage === localStorage ? linksUnder(root) : []) {
    for (const file of needed) links.push([inside(link), inside(file)]);
  }
  return links;
}
