// The key-value store that zarr arrays lie in.
import { RestitchError } from "../../errors.ts";
import { wholeRange } from "../../storage/bytes.ts";
import type { Place } from "../../storage/place.ts";
import type { ByteRange } from "../../tensor/source.ts";

export interface Store {
  readonly folder: Place;
  /** Whether a checksum covers its list of keys, so that an absent key was never written. */
  readonly hasIndex: boolean;
  /** Throws if the key is there and its bytes are not. */
  get(key: string): Promise<ByteRange | undefined>;
}

/** Each key is a file. */
export function folderStore(folder: Place): Store {
  return {
    folder,
    hasIndex: false,
    async get(key) {
      const file = folder.child(key);
      const info = await file.stat();
      return info && wholeRange(await file.open(info));
    },
  };
}

export function missingFile({ path }: Place): RestitchError {
  const hint = "Its save, copy or download may not have finished";
  return new RestitchError("damaged", "the file is missing", { file: path, hint });
}
