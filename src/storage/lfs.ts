// A clone that was made without Git LFS has a few lines of text in place of each large file.
import { RestitchError } from "../errors.ts";
import type { ByteSource } from "../tensor/source.ts";
import { readAll } from "./bytes.ts";

const POINTER = /^version https:\/\/git-lfs\.github\.com\/spec\/v1\r?\n.*^size (\d+)\r?$/ms;
/** Any other file is not even read. */
const [SHORTEST, LONGEST] = [120, 200];

/** The error to give, if `text` is a pointer. */
export function lfsPointerIn(text: string, file: string): RestitchError | undefined {
  const size = text.length <= LONGEST ? POINTER.exec(text)?.[1] : undefined;
  if (size === undefined) return undefined;
  return new RestitchError("damaged", `it is a Git LFS pointer, and not the ${size} bytes that it stands for`, {
    file,
    hint: "Run `git lfs pull` in its repository, or download the file itself",
  });
}

export async function lfsPointerAt(bytes: ByteSource): Promise<RestitchError | undefined> {
  if (bytes.size < SHORTEST || bytes.size > LONGEST) return undefined;
  return lfsPointerIn((await readAll(bytes)).toString(), bytes.name);
}
