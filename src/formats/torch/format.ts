import { flatten } from "../../state/tree.ts";
import type { Format } from "../format.ts";
import { readTorchFile, startsAsTorch } from "./read.ts";

/** What `torch.save` writes. */
export const torch = {
  name: "torch",
  file: {
    recognizes: startsAsTorch,
    async read(bytes, { check }) {
      const tree = await readTorchFile(bytes, { check });
      return { format: "torch", origin: bytes.name, entries: flatten(tree), tree, sideFiles: new Map() };
    },
  },
  target: {
    extensions: [".pt", ".pth", ".bin"],
    options: ["names"],
    isPlainFile: true,
    load: async () => (await import("./target.ts")).writeTorch,
  },
} as const satisfies Format;
