import type { PyValue } from "../encodings/pickle/values.ts";
import type { ByteSource } from "../tensor/source.ts";
import type { Entry } from "./entry.ts";

/** A checkpoint, whatever wrote it: named values, and the files that go with them. */
export interface Snapshot {
  /** As `inspect` prints it. */
  readonly format: string;
  /** The file or folder that holds it, for messages. */
  readonly origin: string;
  readonly entries: readonly Entry[];
  /** The nested state as it was stored, if it was, so that containers keep their types when it is nested again. */
  readonly tree?: PyValue;
  /** Other files of the checkpoint, such as a config or per-rank state, by their path inside it. */
  readonly sideFiles: ReadonlyMap<string, ByteSource>;
  /** How many ranks wrote it. */
  readonly ranks?: number;
  /** Which step of a run folder it is. */
  readonly iteration?: number | "release";
  /** What a user should know about how it was read. */
  readonly warnings?: readonly string[];
}
