import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { openSideFiles } from "../../state/side-files.ts";
import { flatten } from "../../state/tree.ts";
import type { Format } from "../format.ts";
import type { FileReader, FolderReader, Listing } from "../reader.ts";
import { startsAsSafetensors } from "../safetensors/read.ts";
import { startsAsTorch } from "../torch/read.ts";
import { DATA_FILE, METADATA_FILE, SAVED_FILE, startsAsBinaryTensor, startsAsPickle } from "./names.ts";
import { withOptimizerRoles } from "./roles.ts";

const paddleFileReader: FileReader = {
  recognizes(head, name) {
    if (startsAsTorch(head)) return false;
    return SAVED_FILE.test(name) || startsAsBinaryTensor(head) || (startsAsPickle(head) && !startsAsSafetensors(head));
  },

  async read(bytes, { raw, check }, file) {
    const { readPaddleFile } = await import("./read-file.ts");
    const tree = await readPaddleFile(bytes, { raw, check, doubtful: !SAVED_FILE.test(file.name) });
    const entries = withOptimizerRoles(flatten(tree));
    return { format: "paddle", transposedLinear: true, origin: bytes.name, entries, tree, sideFiles: new Map() };
  },
};

const isPaddleFile = (name: string): boolean => DATA_FILE.test(name) || METADATA_FILE.test(name);

const paddleFolderReader: FolderReader = {
  recognizes: (listing) => [...listing.keys()].some(isPaddleFile),

  async read(folder, listing, { iteration, check }) {
    const ids = idsIn(listing);
    const id = ids.find((each) => each === (iteration ?? ids.at(-1)));
    if (id === undefined)
      throw new RestitchError("not-found", `it has no save with id ${iteration}, only ${ids.join(", ")}`);
    const { readPaddleFolder } = await import("./read-folder.ts");
    const { entries, ranks, losses } = await readPaddleFolder({ folder, listing, options: { check } }, id);
    const warnings = [...losses];
    if (ids.length > 1 && iteration === undefined)
      warnings.push(
        `it holds saves with ids ${ids.join(", ")}, of which ${id} is read: ${option("iteration")} chooses another`,
      );
    const isSideFile = (name: string): boolean => !isPaddleFile(name.replace(/\.lock$/, "")) && !name.startsWith(".");
    return {
      format: "paddle",
      transposedLinear: true,
      origin: folder.path,
      entries: withOptimizerRoles(entries),
      sideFiles: await openSideFiles(folder, listing, isSideFile),
      ranks,
      iteration,
      losses,
      warnings,
    };
  },
};

const EXTENSIONS = [".pdparams", ".pdopt", ".pdtensor"];

/** What `paddle.save` writes, and flex_checkpoint's folders. */
export const paddle = {
  name: "paddle",
  files: [/\.(distcp|metadata)$/, /^\d+\.metadata\.lock$/],
  folder: paddleFolderReader,
  file: paddleFileReader,
  target: {
    extensions: EXTENSIONS,
    options: ["ranks"],
    transposedLinear: true,
    async load(name: string) {
      const { writePaddleFile, writePaddleFolder } = await import("./target.ts");
      return EXTENSIONS.some((ending) => name.endsWith(ending)) ? writePaddleFile : writePaddleFolder;
    },
  },
} as const satisfies Format;

/** In rising order. Like Paddle, this goes by the data files where there are any. */
function idsIn(listing: Listing): number[] {
  const names = [...listing.keys()];
  const ofData = names.flatMap((name) => DATA_FILE.exec(name)?.[2] ?? []);
  const ids = ofData.length > 0 ? ofData : names.flatMap((name) => METADATA_FILE.exec(name)?.[1] ?? []);
  return [...new Set(ids.map(Number))].sort((a, b) => a - b);
}
