// Which steps of its run folder a job may save over.
import { judgeStep } from "../../checks/judge.ts";
import { RestitchError } from "../../errors.ts";
import type { Iteration } from "../../formats/run-folder.ts";
import { readRunFolder } from "../../formats/run-steps.ts";
import { option } from "../../option-names.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import type { Place } from "../../storage/place.ts";
import { isStagingName, parseStagingName } from "../../storage/staging/files.ts";

/** What ties a job to the steps in its run folder. Only rank 0 keeps it. */
export class Lineage {
  readonly #own = new Set<Iteration>();
  #resumed = false;

  /** The job has loaded a step of this run, and goes on from it. */
  async resume(run: Place, iteration: Iteration): Promise<void> {
    this.#own.add(iteration);
    if (iteration !== "release") {
      this.#resumed = true;
      return;
    }
    // A release starts at 0. That continues the run only if the save of no numbered step has finished.
    const { listing, steps } = await readRunFolder(run);
    const unfinished = [...listing.keys()].filter(isStagingName).map((name) => parseStagingName(name).targetName);
    this.#resumed ||= [...steps].every(([step, name]) => step === "release" || unfinished.includes(name));
  }

  /** Throws if saving `iteration` would replace another job's complete step, or move the tracker back before one. */
  async assertFree(run: Place, iteration: Iteration, open: (step: Place) => Promise<Snapshot>): Promise<void> {
    if (this.#resumed || this.#own.has(iteration)) return;
    const isFirst = iteration !== "release" && [...this.#own].every((step) => step === "release");
    for (const [step, name] of (await readRunFolder(run)).steps) {
      const isInTheWay = step === iteration || (isFirst && step !== "release" && step > iteration);
      if (!isInTheWay || (await judgeStep(run.child(name), { cost: "index", open })).fault) continue;
      throw new RestitchError("exists", "another job saved this step, and this job did not resume that run", {
        file: run.child(name).path,
        hint: `Load the run first, save to another folder, or pass ${option("overwrite", true)}`,
      });
    }
  }

  add(iteration: Iteration): void {
    this.#own.add(iteration);
  }
}
