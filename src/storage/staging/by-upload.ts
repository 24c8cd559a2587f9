// Staging in an object store, which cannot rename. Each file is uploaded to its final key and held back, and the
// hidden folder keeps only the tickets. Publishing completes the uploads, the index last.
import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError } from "../../errors.ts";
import { looksLikeIndex, type Place } from "../place.ts";
import type { Uploads } from "../storage.ts";
import { INTENT_FILE, isStagingName, type StagedFiles, type StagingFolder } from "./files.ts";
import { readJson } from "./owners.ts";

interface Held {
  readonly version: 1;
  readonly path: string;
  readonly ticket: string;
  /** Present once every part is sent. */
  readonly size?: number;
}

interface Intent {
  readonly version: 1;
  readonly kind: StagingFolder["kind"];
  readonly uploads: readonly Held[];
  /** The path and version of each object that is being replaced. */
  readonly replaced: readonly (readonly [string, string | undefined])[];
}

export function stageByUpload({ target, folder, kind }: StagingFolder, uploads: Uploads): StagedFiles {
  const { storage } = target;
  const [tickets, intentFile] = [folder.child("new"), folder.child(INTENT_FILE)];
  const ticketOf = (name: string): Place =>
    tickets.child(`${kind === "file" ? "file" : encodeURIComponent(name)}.json`);
  const save = (file: Place, value: Held | Intent): Promise<void> => file.write(JSON.stringify(value), { sync: true });

  /** Safe to repeat, and it touches no object that someone else has written since. */
  const carryOut = async (intent: Intent): Promise<void> => {
    const replaced = new Map(intent.replaced);
    const written = new Map(intent.uploads.map(({ path, ticket }) => [path, ticket]));
    const isOld = async (path: string): Promise<boolean> => {
      if (!replaced.has(path) || (await storage.stat(path))?.version !== replaced.get(path)) return false;
      // A new object with the old one's content has its version too.
      const ticket = written.get(path);
      return ticket === undefined || !(await uploads.isComplete(path, ticket));
    };
    const removeOld = (wanted: (path: string) => boolean): Promise<unknown> =>
      mapConcurrently([...replaced.keys()].filter(wanted), async (path) => (await isOld(path)) && storage.remove(path));
    const complete = async ({ path, ticket }: Held): Promise<void> =>
      uploads.complete(path, ticket, { exclusive: !(await isOld(path)) });
    const last = intent.uploads.at(-1);
    // The old index goes first, so that no reader finds it over new data.
    if (intent.kind === "folder") await removeOld((path) => looksLikeIndex(path) || path === last?.path);
    await mapConcurrently(intent.uploads.slice(0, -1), complete);
    await removeOld((path) => !written.has(path));
    if (last) await complete(last);
  };

  const replaceWith = async (held: Held[]): Promise<void> => {
    const intent: Intent = { version: 1, kind, uploads: held, replaced: await objectsAt(target) };
    await save(intentFile, intent);
    await carryOut(intent);
  };

  return {
    async create({ name, size }) {
      const path = kind === "file" ? target.path : target.child(name).path;
      const file = ticketOf(name);
      const earlier = await readJson<Held>(file);
      if (earlier) await uploads.abort(path, earlier.ticket);
      const { partSize, write, ticket } = await uploads.begin(path, size);
      const abort = (): Promise<void> => uploads.abort(path, ticket());
      await save(file, { version: 1, path, ticket: ticket() }).catch((error) =>
        abort().finally(() => Promise.reject(error)),
      );
      return { partSize, write, abort, finish: () => save(file, { version: 1, path, ticket: ticket(), size }) };
    },

    sizeOf: async (name) => (await readJson<Held>(ticketOf(name)))?.size,

    flush: async () => {},

    publish: async (files) =>
      replaceWith(await mapConcurrently(files, async ({ name }) => (await readJson<Held>(ticketOf(name))) as Held)),

    async recover() {
      const intent = await readJson<Intent>(intentFile);
      if (!intent) return false;
      try {
        await carryOut(intent);
        return true;
      } catch (error) {
        // Another writer has taken the target, or the uploads have expired: there is nothing left to finish.
        if (!(error instanceof RestitchError) || error.code === "io") throw error;
        await intentFile.remove();
        return false;
      }
    },

    async withdraw() {
      await replaceWith([]);
      // Servers with real folders go on listing an empty one.
      if (!(await target.stat())) await target.remove();
    },

    async release() {
      await mapConcurrently((await tickets.stat()) ? [...(await tickets.list()).keys()] : [], async (name) => {
        const held = await readJson<Held>(tickets.child(name));
        if (held) await uploads.abort(held.path, held.ticket);
      });
    },
  };
}

async function objectsAt(place: Place): Promise<[string, string | undefined][]> {
  const info = await place.stat();
  if (info?.kind !== "folder") return info ? [[place.path, info.version]] : [];
  const found: [string, string | undefined][] = [];
  for (const [name, { kind, version }] of await place.list()) {
    if (kind === "file") found.push([place.child(name).path, version]);
    else if (!isStagingName(name)) found.push(...(await objectsAt(place.child(name))));
  }
  return found;
}
