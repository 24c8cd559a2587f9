// Runs a job once for every fault that can strike it, and holds what is left to the promises of docs/guarantees.md.
import { createHash } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { expect } from "vitest";
import { open } from "../../src/index.ts";
import { isStagingName } from "../../src/storage/staging/staging.ts";
import { refusal } from "./checkpoints.ts";
import { type DiskOptions, FaultyDisk, type Image, readImage, systemError, writeImage } from "./faulty-disk.ts";
import { seeded } from "./random.ts";
import { scratch } from "./scratch.ts";

export interface Scenario extends Pick<DiskOptions, "swaps"> {
  /** Makes what is there before the job. */
  prepare?(root: string): unknown;
  job(root: string): Promise<unknown>;
  /** The checkpoints and trackers that the job changes, by their paths in `root`. Each must be as before or as after. */
  targets: string[] | ((after: Image) => string[]);
  /** Those of the targets that a job which met a fault may leave as they were, and still succeed. */
  optional?: string[];
  /** The target folder stays and its files are replaced, so a crash may leave the old ones partly moved aside. */
  inPlace?: boolean;
  /** A further check of what a fault left. */
  check?(root: string): Promise<unknown>;
}

const RANDOM_POWER_CUTS = 4;
/** Thousands of reruns would wait for a real disk to sync. */
const IN_MEMORY = fs.existsSync("/dev/shm") ? "/dev/shm" : undefined;
const TRACKERS = /latest[^/]*$/;

const isHidden = (name: string) => name.split("/").some(isStagingName);

function digest(image: Image, wanted = (_name: string) => true): string[] {
  return [...image]
    .filter(([name]) => wanted(name))
    .map(([name, file]) => `${name} ${file ? createHash("sha1").update(file.data).digest("hex") : "folder"}`)
    .sort();
}

const partOf = (image: Image, target: string) =>
  digest(image, (name) => `${name}/`.startsWith(`${target}/`) && !isHidden(name)).join("\n");

const [written, lost] = [(_, current) => current, (synced) => synced];

/** Every state in which a kill or a power cut could leave the disk as it is now. */
function crashes(disk: FaultyDisk, random): [kind: "kills" | "powerCuts", Image][] {
  const torn = (synced, current) =>
    [synced, current, Buffer.alloc(current.length), current.subarray(0, current.length >> 1)][random.int(0, 3)];
  const powerCuts = [
    disk.afterCrash(() => false, lost),
    disk.afterCrash(() => true, lost),
    disk.afterCrash((latest) => latest, lost),
    ...Array.from({ length: RANDOM_POWER_CUTS }, () => disk.afterCrash(() => random.int(0, 1) === 1, torn)),
  ];
  return [
    ["kills", disk.afterCrash(() => true, written)],
    ...powerCuts.map((image) => ["powerCuts", image] as ["powerCuts", Image]),
  ];
}

/** Returns how many different faults of each kind it tried. */
export async function tryEveryFault({ prepare, job, targets, optional = [], check, swaps = true, inPlace }: Scenario) {
  const root = path.join(scratch(IN_MEMORY), "root");
  fs.mkdirSync(root);
  await prepare?.(root);
  const before = readImage(root);

  // Each write gets half-way first, so that a crash can come in the middle of it.
  const random = seeded(1);
  const states: ReturnType<typeof crashes> = [];
  let finalStates: typeof states;
  {
    let isRest = false;
    using disk = new FaultyDisk(root, before, {
      swaps,
      before(operation, _, length = 0) {
        states.push(...crashes(disk, random));
        isRest = operation === "write" && !isRest && length > 1;
        return isRest ? length >> 1 : undefined;
      },
    });
    await job(root);
    finalStates = crashes(disk, random);
  }
  const after = readImage(root);
  const names = typeof targets === "function" ? targets(after) : targets;
  const isNew = (image: Image, among = names) => among.every((name) => partOf(image, name) === partOf(after, name));
  expect([...after.keys()].filter(isHidden)).toEqual([]);
  expect(isNew(before)).toBe(false);
  for (const [, image] of finalStates) expect(isNew(image), "a job that has ended outlasts a power cut").toBe(true);

  const expectSound = async (fault: string, isCrash: boolean): Promise<void> => {
    const image = readImage(root);
    const context = `${fault}, leaving\n${[...image.keys()].join("\n")}\n`;
    const isAsBefore = (name) => partOf(image, name) === partOf(before, name);
    const isAsAfter = (name) => partOf(image, name) === partOf(after, name);
    for (const name of names.filter((each) => !isAsBefore(each) && !isAsAfter(each))) {
      const { message } = await refusal(open(path.join(root, name)));
      const wasEmpty = before.get(name) === null && !partOf(before, name).includes("\n");
      if (wasEmpty) continue;
      if (inPlace) {
        expect(isCrash, `${context}${name} is neither old nor new`).toBe(true);
        const aside = digest(image).map((line) => line.replace(/\.\.restitch-[^/]+\/old\//, ""));
        expect(aside, context).toEqual(expect.arrayContaining(partOf(before, name).split("\n")));
        continue;
      }
      // Where names cannot be swapped, the old checkpoint is whole, and the error says where.
      expect(isCrash && !swaps, `${context}${name} is neither old nor new`).toBe(true);
      const moved = path.relative(root, /\S+\/old\b/.exec(message)?.[0] ?? root);
      const displaced = digest(image, (each) => `${each}/`.startsWith(`${moved}/`));
      expect(displaced.join("\n").replaceAll(moved, name), context).toBe(partOf(before, name));
    }
    for (const name of names.filter((each) => TRACKERS.test(each) && !isAsBefore(each))) {
      const step = path.join(root, path.dirname(name));
      expect(await open(step).then(() => "whole", String), context).toBe("whole");
    }
    const isUntouched = (name) => !isHidden(name) && !names.some((target) => `${name}/`.startsWith(`${target}/`));
    expect(digest(image), context).toEqual(expect.arrayContaining(digest(before, isUntouched)));
    await check?.(root);

    // Without --overwrite, a rerun may find that there is nothing left to do.
    await job(root).catch((error) => expect(error.code === "exists" && isNew(image), `${context}${error}`).toBe(true));
    expect(digest(readImage(root)), `the rerun after ${context}`).toEqual(digest(after));
  };

  const counts = { errors: 0, kills: 0, powerCuts: 0 };
  const seen = new Set<string>();
  for (const [kind, image] of [...states, ...finalStates].sort(([a], [b]) => a.localeCompare(b))) {
    const state = digest(image).join();
    if (seen.has(state)) continue;
    seen.add(state);
    writeImage(root, image);
    await expectSound(`${kind} ${counts[kind]++}`, true);
  }

  // EIO strikes once. A full disk takes half of a write, and stays full.
  for (const code of ["EIO", "ENOSPC"]) {
    for (let at = 0, count = 1; at < count; at++) {
      count = 0;
      let struck: string | undefined;
      const fail: DiskOptions["before"] = (operation, file, length = 0) => {
        if (code === "ENOSPC" && operation === "remove") return undefined;
        const isFirst = count++ === at;
        if (isFirst) struck = `${code} at the ${operation} of ${file}`;
        if (isFirst && code === "ENOSPC" && length > 1) return length >> 1;
        if (isFirst || (struck && code === "ENOSPC")) throw systemError(code);
        return undefined;
      };
      let error: Error | undefined;
      {
        using disk = new FaultyDisk(root, before, { swaps, before: fail });
        error = await job(root).then(
          () => undefined,
          (thrown) => thrown,
        );
        const required = struck ? names.filter((name) => !optional.includes(name)) : names;
        if (!error)
          expect(
            isNew(
              disk.afterCrash(() => false, lost),
              required,
            ),
            `success after ${struck}`,
          ).toBe(true);
      }
      if (!struck) break;
      if (error) expect([error.name, error.message]).toEqual(["RestitchError", expect.stringContaining(code)]);
      counts.errors++;
      count = at + 2;
      await expectSound(struck, code === "ENOSPC");
    }
  }
  return counts;
}
