// Formats that are known and not read. Naming them keeps a user from converting one rank's file as if it were the model.
import { RestitchError } from "../../errors.ts";
import type { Format } from "../format.ts";
import type { Listing } from "../reader.ts";

const KNOWN = [
  {
    laterPart: /^consolidated\.(?!00)\d\d\.pth$/,
    reason: "Meta's consolidated.NN.pth files, each a model-parallel part of one model, cannot be read",
    hint: "Use the model's Hugging Face release, or merge them with transformers' convert_llama_weights_to_hf.py",
  },
  {
    laterPart: /^(ep\d+-)?ba\d+-rank[1-9]\d*\.pt$/,
    reason: "Composer's older sharded checkpoints, with a file for each rank, cannot be read",
    hint: "Load it in Composer on as many ranks, and save it with state_dict_type full",
  },
];

const knownIn = (listing: Listing): (typeof KNOWN)[number] | undefined =>
  KNOWN.find(({ laterPart }) => [...listing.keys()].some((name) => laterPart.test(name)));

export const unsupported = {
  name: "unsupported",
  fallback: {
    recognizes: (listing) => knownIn(listing) !== undefined,
    async read(folder, listing) {
      const { reason, hint } = knownIn(listing) as (typeof KNOWN)[number];
      throw new RestitchError("unsupported", reason, { file: folder.path, hint });
    },
  },
} as const satisfies Format;
