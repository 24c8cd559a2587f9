// Calls that look at files, made in the way that suits the file system. On a local disk a call takes microseconds, and
// handing it to Node's thread pool would cost several times that. On NFS or Lustre it is a round trip, and only the pool
// lets calls overlap. So calls are made directly, and timed, until a good share of them are slow.
import fs from "node:fs";
import { promisify } from "node:util";

/** A call is slow if it takes this long, beyond the time to copy its bytes. */
const SLOW_MS = 0.2;
const COPIED_BYTES_PER_MS = 2 ** 19;
/** The scheduler often pauses a thread in a longer call, so that a slow one says less. */
const SHORT_CALL_BYTES = 2 ** 18;
/** A quick call lowers the score by one. A slow one raises it by three, or by one if it is long. */
const [SLOW_SCORE, MAX_SCORE] = [8, 12];
/** After this many calls in the pool, one is timed again. */
const POOLED_CALLS = 32;

let score = 0;
let leftToPool = 0;

/** Whether this thread's calls are slow at present. */
export function callsAreSlow(): boolean {
  return score >= SLOW_SCORE;
}

/** Makes a synchronous call that moves `bytes`, and notes how long it took. */
export function timed<T>(call: () => T, bytes = 0): T {
  // `performance` would be loaded for this alone, which slows a short command.
  const start = process.uptime();
  const result = call();
  const isSlow = 1000 * (process.uptime() - start) > SLOW_MS + bytes / COPIED_BYTES_PER_MS;
  score = isSlow ? Math.min(score + (bytes > SHORT_CALL_BYTES ? 1 : 3), MAX_SCORE) : Math.max(score - 1, 0);
  leftToPool = isSlow && callsAreSlow() ? POOLED_CALLS : 0;
  return result;
}

async function either<T>(direct: () => T, pooled: () => Promise<T>, bytes?: number): Promise<T> {
  return leftToPool-- > 0 ? pooled() : timed(direct, bytes);
}

export function open(path: string): Promise<number> {
  return either(
    () => fs.openSync(path, "r"),
    () => promisify(fs.open)(path, "r"),
  );
}

/** Gives the number of bytes read, which may be short. */
export function read(descriptor: number, into: Uint8Array, position: number): Promise<number> {
  return either(
    () => fs.readSync(descriptor, into, 0, into.length, position),
    () =>
      new Promise((resolve, reject) =>
        fs.read(descriptor, into, 0, into.length, position, (error, count) => (error ? reject(error) : resolve(count))),
      ),
    into.length,
  );
}

export function stat(path: string): Promise<fs.Stats> {
  return either(
    () => fs.statSync(path),
    () => fs.promises.stat(path),
  );
}

export function readdir(path: string): Promise<string[]> {
  return either(
    () => fs.readdirSync(path),
    () => fs.promises.readdir(path),
  );
}

// A client may answer these two from its cache, so they say nothing of the other calls and are not timed.

export async function fstat(descriptor: number): Promise<fs.Stats> {
  return callsAreSlow() ? promisify(fs.fstat)(descriptor) : fs.fstatSync(descriptor);
}

export async function close(descriptor: number): Promise<void> {
  return callsAreSlow() ? promisify(fs.close)(descriptor) : fs.closeSync(descriptor);
}
