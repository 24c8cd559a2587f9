import { hideSecrets, withoutSecrets } from "./secrets.ts";

/**
 * What went wrong, for callers that act on it.
 *
 * - `not-found`: a path or a name does not exist.
 * - `damaged`: a checkpoint is cut short, incomplete, or fails a checksum.
 * - `unsupported`: the input is not in a format, or uses a feature, that restitch reads or writes.
 * - `invalid`: the request makes no sense for this input, or would give a wrong result.
 * - `exists`: the target is already there.
 * - `io`: the storage or the network failed.
 * - `timeout`: another rank did not answer in time.
 */
export type ErrorCode = "not-found" | "damaged" | "unsupported" | "invalid" | "exists" | "io" | "timeout";

/** Where an error arose. */
export interface ErrorDetails {
  /** The file or folder at fault. */
  file?: string;
  /** The tensor or object at fault. */
  tensor?: string;
  /** What the user could try. */
  hint?: string;
  /** The underlying error. */
  cause?: unknown;
}

/** The error that restitch throws. Its message names the file, the tensor, the cause and what to try. */
export class RestitchError extends Error {
  override readonly name: string = "RestitchError";
  /** The kind of failure. */
  readonly code: ErrorCode;
  /** The cause alone, without file, tensor or hint. */
  readonly reason: string;
  /** The file or folder at fault, where there is one. */
  readonly file: string | undefined;
  /** The tensor or object at fault, where there is one. */
  readonly tensor: string | undefined;
  /** What the user could try. */
  readonly hint: string | undefined;

  constructor(code: ErrorCode, why: string, { file: path, tensor, hint, cause }: ErrorDetails = {}) {
    const [reason, file] = [hideSecrets(why), path && withoutSecrets(path)];
    const subject = [file, tensor === undefined ? undefined : JSON.stringify(tensor)].filter(Boolean);
    super([...subject, reason].join(": ") + (hint ? `. ${hint}` : ""), cause === undefined ? undefined : { cause });
    this.code = code;
    this.reason = reason;
    this.file = file;
    this.tensor = tensor;
    this.hint = hint;
  }
}

const SYSTEM_REASONS: Record<string, string> = {
  ENOENT: "no such file or folder",
  ENOSPC: "no space left on the device",
  EDQUOT: "the disk quota is used up",
  EFBIG: "the file is too large for this file system or for the process's limit",
  EACCES: "permission denied",
  EROFS: "the file system is read-only",
  EMFILE: "too many open files",
  ENOTDIR: "a part of the path is not a folder",
  EISDIR: "it is a folder, where a file was expected",
};

/** Adds the details that `error` lacks, and turns a system error into ours. Aborts and bugs pass unchanged. */
export function withDetails(error: unknown, details: ErrorDetails): unknown {
  if (error instanceof RestitchError) {
    return new RestitchError(error.code, error.reason, {
      file: error.file ?? details.file,
      tensor: error.tensor ?? details.tensor,
      hint: error.hint ?? details.hint,
      cause: error.cause,
    });
  }
  const { code, syscall, message } = (error ?? {}) as NodeJS.ErrnoException;
  if (code === undefined || syscall === undefined) return error;
  const reason = code in SYSTEM_REASONS ? `${SYSTEM_REASONS[code]} (${code})` : message;
  return new RestitchError(
    code === "ENOENT" ? "not-found" : code === "EEXIST" && syscall === "open" ? "exists" : "io",
    reason,
    { ...details, cause: error },
  );
}

/** Runs `action`, and adds `details` to what it throws or rejects with. */
export function errorsAbout<T>(details: ErrorDetails, action: () => T): T {
  const fail = (error: unknown): Promise<never> => Promise.reject(withDetails(error, details));
  try {
    const result = action();
    return result instanceof Promise ? (result.catch(fail) as T) : result;
  } catch (error) {
    throw withDetails(error, details);
  }
}

/** The result of `action`, or `undefined` if it throws. */
export function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** Checks options by their names. One that is left out passes. */
export function assertPositiveIntegers(options: Readonly<Record<string, number | undefined>>): void {
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || (Number.isSafeInteger(value) && value >= 1)) continue;
    throw new RestitchError("invalid", `${name} must be a whole number from 1, not ${value}`);
  }
}

/** A `RestitchError` as plain data, to cross to another thread or rank. */
export interface ErrorRecord extends Omit<ErrorDetails, "cause"> {
  code: ErrorCode;
  reason: string;
}

export function toErrorRecord(error: unknown): ErrorRecord {
  if (!(error instanceof RestitchError)) {
    return { code: "io", reason: error instanceof Error ? error.message : String(error) };
  }
  const { code, reason, file, tensor, hint } = error;
  return { code, reason, file, tensor, hint };
}

export function fromErrorRecord({ code, reason, ...details }: ErrorRecord): RestitchError {
  return new RestitchError(code, reason, details);
}
