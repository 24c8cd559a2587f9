/** What a suite is made of. A suite is a file in ../suites whose default export is a list of jobs. */

/** Data that is made once and kept in the scratch folder. */
export interface Input {
  /** Names its folder: change it when `make` changes, or the old data will be used. */
  name: string;
  /** Fills an empty folder, which is renamed afterwards. What is timed goes in its entry `checkpoint`. */
  make(folder: string): Promise<unknown>;
  /** Too big to keep: removed when its job ends. */
  temporary?: boolean;
  /** Its data files are holes, so only its index is read into the page cache. */
  sparse?: boolean;
}

export interface Paths {
  /** The input's folder, for whatever `make` left beside the checkpoint. */
  folder: string;
  /** `checkpoint` in that folder. It is in the page cache when a run starts. */
  source: string;
  /** Where to write. It does not exist when a run starts, and whatever lies in its parent is removed afterwards. */
  output: string;
}

export interface Sample {
  seconds: number;
  peakBytes?: number;
  stdout?: string;
}

/** One way to do a job. It times itself, so it decides what counts. */
export interface Contender {
  name: string;
  run(paths: Paths): Promise<Sample>;
  /** Runs only `--peer-runs` times. */
  slow?: boolean;
}

/** A peer, with at most one target. With none, it is only reported. */
export interface Comparison {
  peer: Contender;
  /** Our time may be at most this multiple of the peer's. */
  atMost?: number;
  /** The peer's time must be at least this multiple of ours. */
  speedup?: number;
}

export interface Job {
  name: string;
  input: Input;
  ours: Contender;
  against: Comparison[];
  /** The target for our peak resident memory, in units of 10^6 bytes. */
  peakMegabytes?: number;
  /** A cap on `--runs`, for a job that is long or whose time does not matter. */
  maxRuns?: number;
  /** Throws unless our output is right. Called after our first run. */
  check(paths: Paths, sample: Sample): Promise<unknown>;
  /** Stops whatever its contenders started. */
  cleanUp?(): Promise<unknown>;
}
