// What retention knows of each step.
import { createHash } from "node:crypto";
import type { Cost, JudgeOptions } from "../checks/judge.ts";
import type { RestitchError } from "../errors.ts";
import type { Iteration } from "../formats/run-folder.ts";
import type { RunFolder } from "../formats/run-steps.ts";
import type { Place } from "../storage/place.ts";
import { filesUnder } from "../storage/walk.ts";
import { type Content, contentOf } from "./step-files.ts";
import { folderOf, isNotUnderstood, judgeStepOf } from "./steps.ts";

export interface VerdictOptions extends JudgeOptions {
  /** A step that the caller has just written, and that need not be read again. */
  saved?: Iteration;
  /** Carries from call to call which steps are complete, each with a stamp of its files. It is opened again if they change. */
  complete?: Map<Iteration, string>;
}

type Verdict = { readonly fault?: RestitchError; readonly content?: Content };

/** Judges each step once, or twice to read it in full, and keeps no more of it than removal needs. */
export class Verdicts {
  readonly #run: RunFolder;
  readonly #options: VerdictOptions;
  readonly #known = new Map<number, Verdict>();

  constructor(run: RunFolder, options: VerdictOptions) {
    this.#run = run;
    this.#options = options;
  }

  async faultOf(iteration: number, cost?: Cost): Promise<RestitchError | undefined> {
    const { saved, complete } = this.#options;
    const stamp = complete && (await stampOf(folderOf(this.#run, iteration)));
    const isKnown = iteration === saved || (stamp && !cost && complete?.get(iteration) === stamp);
    const fault = isKnown ? undefined : (await this.#judge(iteration, cost)).fault;
    if (stamp && !fault) complete?.set(iteration, stamp);
    else complete?.delete(iteration);
    return fault;
  }

  async contentOf(iteration: number): Promise<Content | undefined> {
    return (await this.#judge(iteration)).content;
  }

  async #judge(iteration: number, cost?: Cost): Promise<Verdict> {
    const known = this.#known.get(iteration);
    if (known && !cost) return known;
    const verdict = await judgeStepOf(this.#run, iteration, { ...this.#options, cost }).then(
      ({ snapshot, fault }) => ({ fault, content: snapshot && contentOf(snapshot, folderOf(this.#run, iteration)) }),
      (error) => (isNotUnderstood(error) ? { fault: error } : Promise.reject(error)),
    );
    this.#known.set(iteration, verdict);
    return verdict;
  }
}

async function stampOf(step: Place): Promise<string> {
  return createHash("sha1")
    .update(JSON.stringify([...(await filesUnder(step))]))
    .digest("hex");
}
