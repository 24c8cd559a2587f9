import { openSideFiles } from "../../state/side-files.ts";
import { EXTRA_STATE_FOLDER } from "../extra-state.ts";
import type { Format } from "../format.ts";
import { INDEX_FILE } from "./index-file.ts";
import { withMetaFile } from "./lightning.ts";
import { isDcpDataFile, isDcpIndexFile, readDcp } from "./read.ts";

const isDcpFile = (name: string): boolean => isDcpIndexFile(name) || isDcpDataFile(name);
const isSideFile = (name: string): boolean => !isDcpFile(name) && !name.startsWith(".");

/** PyTorch's Distributed Checkpoint. */
export const dcp = {
  name: "dcp",
  loadsAtAnyLayout: true,
  files: [/\.(distcp|metadata)$/, /^extra_state$/],
  indexes: [INDEX_FILE],
  folder: {
    recognizes: (listing) => [...listing].some(([name, { kind }]) => kind === "file" && isDcpFile(name)),
    async read(folder, listing, options) {
      const { entries, ranks } = await readDcp(folder, listing, { check: options.check });
      const sideFiles = await openSideFiles(folder, listing, isSideFile, [EXTRA_STATE_FOLDER]);
      const evidence = { index: listing.has(INDEX_FILE) ? INDEX_FILE : undefined };
      return withMetaFile({ format: "dcp", origin: folder.path, entries, ranks, sideFiles, evidence }, options);
    },
  },
  target: {
    options: ["ranks", "release", "config", "names"],
    weightsOnly: ({ release }) => release === true,
    torchStateDict: true,
    load: async () => (await import("./target.ts")).writeDcp,
  },
} as const satisfies Format;
