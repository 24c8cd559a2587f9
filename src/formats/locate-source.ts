import { RestitchError } from "../errors.ts";
import { locate } from "../storage/locate.ts";
import { overlay } from "../storage/overlay.ts";
import type { Place } from "../storage/place.ts";
import type { Storage } from "../storage/storage.ts";
import { FORMATS } from "./registry.ts";

/** Like `locate`, but several folders, each with some of one checkpoint's files, become one place. */
export async function locateSource(paths: string | readonly string[], storage?: Storage): Promise<Place> {
  const places = await Promise.all([paths].flat().map((path) => locate(path, storage)));
  if (places.length === 0) throw new RestitchError("invalid", "the list of sources is empty");
  const perNode = FORMATS.flatMap((format) => format.perNode ?? []);
  return places.length === 1 ? places[0] : overlay(places, perNode);
}
