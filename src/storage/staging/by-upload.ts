// Staging in an object store, which cannot rename. Each file is uploaded to its final key and held back, and the
// hidden folder keeps only the tickets. Publishing completes the uploads, the index last.

import { mapConcurrently } from "../../concurrency.ts";
import { RestitchError, withDetails } from "../../errors.ts";
import { option } from "../../option-names.ts";
import type { Place } from "../place.ts";
import { UploadLost, type Uploads } from "../storage.ts";
import { filesUnder } from "../walk.ts";
import { INTENT_FILE, isStagingName, type PublishOptions, type StagedFiles, type StagingFolder } from "./files.ts";
import { readJson } from "./owners.ts";
import { withUploadLock } from "./upload-lock.ts";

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
  /** How the names of indexes end. */
  readonly indexes?: readonly string[];
}

export function stageByUpload(staging: StagingFolder, uploads: Uploads): StagedFiles {
  const { target, folder, kind } = staging;
  const { storage } = target;
  const [tickets, intentFile] = [folder.child("new"), folder.child(INTENT_FILE)];
  const ticketOf = (name: string): Place =>
    tickets.child(`${kind === "file" ? "file" : encodeURIComponent(name)}.json`);
  const save = (file: Place, value: Held | Intent): Promise<void> => file.write(JSON.stringify(value), { sync: true });

  const removeAll = (paths: string[]): Promise<unknown> => mapConcurrently(paths, (path) => storage.remove(path));

  /** Safe to repeat. It touches nothing unless every upload can still be completed, and no object of another writer. */
  const carryOut = async (intent: Intent, others: Place[]): Promise<void> => {
    const [replaced, present] = [new Map(intent.replaced), new Map(await objectsAt(target))];
    const isOld = (path: string): boolean =>
      replaced.has(path) && present.has(path) && present.get(path) === replaced.get(path);
    const remaining = await mapConcurrently(intent.uploads, async (held) => {
      const { path, ticket } = held;
      // This comes first, because a new object with the old one's content has its version too.
      if (present.has(path) && (await uploads.isComplete(path, ticket))) return [];
      if (present.has(path) && !isOld(path)) throw taken(target);
      if (!(await uploads.isPending(path, ticket))) throw new UploadLost(path);
      return [held];
    }).then((found) => found.flat());
    // A commit that a dead writer left half done must not be finished over this one.
    await mapConcurrently(others, (other) => other.child(INTENT_FILE).remove());

    const last = intent.uploads.at(-1);
    const data = remaining.filter((held) => held !== last);
    const written = new Set(intent.uploads.map(({ path }) => path));
    const obsolete = [...replaced.keys()].filter((path) => !written.has(path) && isOld(path));
    const isIndex = (path: string): boolean => intent.indexes?.some((name) => path.endsWith(name)) ?? false;
    // The old index goes first, so that no reader finds it over new data. A lone file is replaced in one step.
    if (data.length + obsolete.length > 0) {
      const old = [...obsolete, ...remaining.map(({ path }) => path).filter(isOld)];
      await removeAll(old.filter((path) => path === last?.path || isIndex(path)));
    }
    // Amazon drops an upload that is completed on a condition after its key was deleted. So once anything is replaced,
    // the lock alone keeps writers apart.
    const complete = ({ path, ticket }: Held): Promise<void> =>
      uploads.complete(path, ticket, { exclusive: replaced.size === 0 });
    await mapConcurrently(data, complete);
    await removeAll(obsolete.filter((path) => !isIndex(path)));
    if (last && remaining.includes(last)) await complete(last);
  };

  const replaceWith = (held: Held[], { replace, indexes }: PublishOptions): Promise<void> =>
    withUploadLock(staging, async (others) => {
      const intent: Intent = { version: 1, kind, uploads: held, replaced: await objectsAt(target), indexes };
      if (!replace && intent.replaced.length > 0) throw taken(target);
      await save(intentFile, intent);
      await carryOut(intent, others).catch((error) => {
        if (error instanceof UploadLost) throw error;
        throw withDetails(error, { hint: "The next job that writes there finishes this commit first" });
      });
    });

  /** Says whether the commit could be finished. If not, what it had shown is taken back. */
  const finish = async (others: Place[]): Promise<boolean> => {
    const intent = await readJson<Intent>(intentFile);
    if (!intent) return false;
    try {
      await carryOut(intent, others);
      return true;
    } catch (error) {
      if (!(error instanceof UploadLost || (error as RestitchError).code === "exists")) throw error;
      const shown = await mapConcurrently(intent.uploads, ({ path, ticket }) => uploads.isComplete(path, ticket));
      // With the last file shown the commit was finished, and what has changed since is someone else's doing.
      if (!shown.at(-1)) await removeAll(intent.uploads.flatMap(({ path }, at) => (shown[at] ? path : [])));
      await intentFile.remove();
      return false;
    }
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

    async sizeOf(name) {
      const held = await readJson<Held>(ticketOf(name));
      return held?.size !== undefined && (await uploads.isPending(held.path, held.ticket)) ? held.size : undefined;
    },

    flush: async () => {},

    async publish(files, options = { replace: true }) {
      const held = await mapConcurrently(files, async ({ name }) => (await readJson<Held>(ticketOf(name))) as Held);
      await replaceWith(held, options);
    },

    recover: async () => (await intentFile.stat()) !== undefined && withUploadLock(staging, finish),

    async withdraw(indexes) {
      await replaceWith([], { replace: true, indexes });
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

function taken({ path }: Place): RestitchError {
  const hint = `Pass ${option("overwrite")} to replace it`;
  return new RestitchError("exists", "another writer put its output there first", { file: path, hint });
}

async function objectsAt(place: Place): Promise<[string, string | undefined][]> {
  const info = await place.stat();
  if (info?.kind !== "folder") return info ? [[place.path, info.version]] : [];
  return Array.from(await filesUnder(place, isStagingName), ([name, { version }]) => [place.child(name).path, version]);
}
