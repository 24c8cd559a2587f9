// What `inspect --html` hands to the page's script.

export type RoleKind = "weight" | "optimizer" | "other";

export interface ReportTensor {
  readonly name: string;
  readonly dtype: string;
  readonly shape: readonly number[];
  readonly bytes: number;
  readonly group: RoleKind;
  /** An index into `cuts`. */
  readonly cut: number;
  readonly sha256?: string;
}

export interface ReportFile {
  readonly name: string;
  /** Where the file's name gives it. */
  readonly rank?: number;
}

/** For each piece in turn: an index into `files`, its offset on each axis, and its size on each axis. */
export type PackedCut = readonly number[];

export interface ReportData {
  readonly origin: string;
  /** Pairs of a label and a value. */
  readonly facts: readonly (readonly [string, string])[];
  readonly warnings: readonly string[];
  readonly tensors: readonly ReportTensor[];
  readonly objects: readonly { readonly name: string; readonly text: string }[];
  readonly files: readonly ReportFile[];
  /** Tensors that are cut alike share one, which keeps the page of a thousand ranks small. */
  readonly cuts: readonly PackedCut[];
}
