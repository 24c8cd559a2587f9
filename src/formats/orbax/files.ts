// The names that Orbax gives its files and folders.

export const TREE_FILE = "_METADATA";
export const STEP_FILE = "_CHECKPOINT_METADATA";
export const STRINGS_FILE = "_strings.json";
export const MANIFEST_FILE = "manifest.ocdbt";
export const COMMIT_FILE = "commit_success.txt";
/** Where old releases keep small leaves, as msgpack. */
export const AGGREGATE_FILE = "checkpoint";
export const ZARR2_HEADER = ".zarray";
export const ZARR3_HEADER = "zarr.json";

/** The ending of a step or an item that is still being written. */
export const UNFINISHED = /\.orbax-checkpoint-tmp(-\d+)?$/;
/** The one file of an item that holds JSON. */
export const JSON_ITEM_FILE = /^(metadata|metrics|data\.json)$/;

const MARKS = [TREE_FILE, STEP_FILE, MANIFEST_FILE];
const BOOKKEEPING = [...MARKS, STRINGS_FILE, COMMIT_FILE, AGGREGATE_FILE, "_sharding", "orbax.checkpoint"];
const INNER_FILE = /^(array_metadatas\/process_\d+|(ocdbt\.process_\w+\/)?(manifest\.ocdbt|d\/[\da-f]{32}))$/;
const ARRAY_FILE = /^(\.zarray|zarr\.json|\d+(\.\d+)*|c(\/\d+)*)$/;

interface Names {
  has(name: string): boolean;
}

export function isOrbaxFolder(listing: Names): boolean {
  return MARKS.some((name) => listing.has(name));
}

export function isBookkeeping(name: string): boolean {
  return BOOKKEEPING.includes(name);
}

/** Whether Orbax wrote the file at `path`, as the other `paths` under the same folder show. */
export function isOrbaxFile(path: string, paths: Names): boolean {
  const steps = path.split("/");
  return steps.some((_, depth) => {
    const inner = steps.slice(depth).join("/");
    const beside = { has: (name: string) => paths.has([...steps.slice(0, depth), name].join("/")) };
    // Only the folder itself and its items count: a run or an export further down is not a part of it.
    if (depth === 0 || (depth === 1 && paths.has(STEP_FILE))) {
      if (isOrbaxFolder(beside) && (isBookkeeping(inner) || INNER_FILE.test(inner))) return true;
      if (depth === 1 && (inner === COMMIT_FILE || JSON_ITEM_FILE.test(inner))) return true;
    }
    return isOrbaxFolder(paths) && ARRAY_FILE.test(inner) && (beside.has(ZARR2_HEADER) || beside.has(ZARR3_HEADER));
  });
}
