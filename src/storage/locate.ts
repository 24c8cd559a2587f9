import { fileURLToPath } from "node:url";
import { RestitchError } from "../errors.ts";
import { schemeOf, withoutSecrets } from "../secrets.ts";
import { localStorage } from "./local.ts";
import { Place } from "./place.ts";
import type { UsualNames } from "./read-only.ts";
import type { Storage } from "./storage.ts";

/** How each URL scheme is reached. Back ends load on first use. */
const SCHEMES: Record<string, (url: string, names: UsualNames) => Promise<Place>> = {
  file: async (url) => new Place(localStorage, fileURLToPath(url)),
  s3: async (url) => new Place(await (await import("./s3/storage.ts")).sharedS3Storage(), url.replace(/^S/, "s")),
  hf: async (url) => (await import("./hub/storage.ts")).locateOnHub(url),
  https: onWeb,
  http: onWeb,
};

const NO_NAMES: UsualNames = { marks: [], others: [] };

export const SCHEME_NAMES: readonly string[] = Object.keys(SCHEMES);

async function onWeb(url: string, names: UsualNames): Promise<Place> {
  return (await import("./http/storage.ts")).locateOnWeb(url, names);
}

/** The place that a path or a URL names; inside `storage`, if one is given. For a checkpoint, use `locateSource`. */
export async function locate(path: string, storage?: Storage, names = NO_NAMES): Promise<Place> {
  if (path === "") throw new RestitchError("invalid", "the path is empty");
  const scheme = schemeOf(path);
  if (storage || !scheme) return new Place(storage ?? localStorage, path);
  const file = withoutSecrets(path);
  if (file !== path && (scheme === "s3" || scheme === "hf")) {
    const hint = `Give credentials through ${scheme === "s3" ? "AWS_PROFILE or AWS_ACCESS_KEY_ID" : "HF_TOKEN"}`;
    throw new RestitchError("invalid", `${scheme}:// takes no password and no query`, { file, hint });
  }
  if (Object.hasOwn(SCHEMES, scheme)) return SCHEMES[scheme](path, names);
  const known = SCHEME_NAMES.map((name) => `${name}://`);
  throw new RestitchError("unsupported", `${scheme}:// is not a known kind of storage`, {
    file,
    hint: `Use a path, or one of ${known.join(", ")}`,
  });
}
