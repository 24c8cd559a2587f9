import type { ConvertOptions, ConvertResult } from "../convert.ts";

/** What an after-import hook is given. */
export interface ImportContext {
  /** The path or URL that was read. */
  readonly source: string;
  /** Where the result appears once the hooks have returned. */
  readonly path: string;
  /** Adds a file beside the weights. */
  readonly addFile: (name: string, content: string | Uint8Array) => void;
}

/** Options of {@link importCheckpoint}. `to` is `megatron`, unless the name of `output` implies another format. */
export interface ImportOptions extends ConvertOptions {
  /** Where to write. By default, a place in the import cache. */
  output?: string;
  /** Whose importer to use. By default, the one for the `model_type` in the source's config. */
  family?: string;
  /** Runs once the tensors are written, and before the result appears. If it throws, nothing appears. */
  afterImport?: (context: ImportContext) => void | Promise<void>;
}

/** What {@link importCheckpoint} made or found. */
export interface ImportResult extends ConvertResult {
  /** The imported checkpoint. */
  readonly path: string;
  /** Whether it was there already, so that nothing was written. */
  readonly cached: boolean;
}
