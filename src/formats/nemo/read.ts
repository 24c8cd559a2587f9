// Shows the archive as a folder, so that the weights are read where they lie.
import { readTarMembers, type TarMember } from "../../encodings/tar.ts";
import { RestitchError } from "../../errors.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { cutShort, readRange } from "../../storage/bytes.ts";
import { Place } from "../../storage/place.ts";
import { listedFiles, READ_ONLY } from "../../storage/read-only.ts";
import type { Storage } from "../../storage/storage.ts";
import type { ByteSource } from "../../tensor/source.ts";
import { megatron } from "../megatron/format.ts";
import type { ReadOptions } from "../reader.ts";
import { torch } from "../torch/format.ts";

const GZIP_MAGIC = 0x1f8b;

export async function readArchive(archive: ByteSource, options: ReadOptions, file: Place): Promise<Snapshot> {
  if ((await readRange(archive, 0, 2)).readUInt16BE() === GZIP_MAGIC) {
    throw new RestitchError("unsupported", "it is a compressed NeMo archive, which cannot be read in place", {
      hint: "Unpack it with tar, and give what it holds",
    });
  }
  const root = new Place(storageOver(archive, await readTarMembers(archive), file), file.path);
  const [folder, single] = [root.child("model_weights"), root.child("model_weights.ckpt")];
  const listing = await folder.list();
  if (megatron.folder.recognizes(listing)) {
    const { evidence, ...snapshot } = await megatron.folder.read(folder, listing, options);
    // The rest of the evidence names files, which the checks would look for in a real folder.
    return { ...snapshot, origin: file.path, evidence: { readStored: evidence?.readStored } };
  }
  if (await single.stat()) return { ...(await torch.file.read(await single.open(), options)), origin: file.path };
  const reason = `this NeMo archive has neither ${folder.name}/ nor ${single.name}`;
  throw new RestitchError("unsupported", reason, { hint: "NeMo 1's older mp_rank_* folders cannot be read" });
}

function storageOver(archive: ByteSource, members: ReadonlyMap<string, TarMember>, file: Place): Storage {
  return {
    ...READ_ONLY,
    ...listedFiles(file.path, members, archive.version),
    canonical: async (path) => (await file.storage.canonical(file.path)) + path.slice(file.path.length),
    open(name) {
      const { position, size } = members.get(name.slice(file.path.length + 1)) as TarMember;
      const read = async (into: Uint8Array, at: number): Promise<void> => {
        if (at + into.length > size) throw cutShort(name, at + into.length, size);
        await archive.read(into, position + at);
      };
      return { name, size, read, version: archive.version, cheapGap: archive.cheapGap };
    },
  };
}
