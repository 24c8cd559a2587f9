import { mapConcurrently } from "../concurrency.ts";
import type { ExecuteOptions } from "../engine/execute.ts";
import { bytesReadBy, type Plan } from "../engine/plan.ts";
import type { ByteSource } from "../tensor/source.ts";

const FILES_AT_ONCE = 4;

/** Brings into their local cache the remote files that a plan reads, if they have one. It then runs as a local job. */
export async function downloadSources(plan: Plan, { signal, onProgress }: ExecuteOptions): Promise<void> {
  const files = bytesReadBy(plan).filter(({ download }) => download);
  const bytesTotal = files.reduce((sum, { address, size }) => sum + (address ? 0 : size), 0);
  let bytesDone = 0;
  const download = async (file: ByteSource): Promise<void> => {
    let counted = 0;
    const onBytes = (bytes: number): void => {
      bytesDone += bytes - counted;
      counted = bytes;
      onProgress?.({ bytesDone, bytesTotal, stage: "download" });
    };
    await file.download?.({ signal, onBytes: file.address ? undefined : onBytes });
  };
  await mapConcurrently(files, download, FILES_AT_ONCE);
}
