// What a Checkpointer needs of the format that its steps are in. Commit, tracker and retention are the same for all.
import type { ProcessGroup } from "../comm/process-group.ts";
import { openSnapshot } from "../formats/open.ts";
import type { Iteration } from "../formats/run-folder.ts";
import type { Place } from "../storage/place.ts";
import { load } from "./load/load.ts";
import type { LoadResult, LoadSettings } from "./load/options.ts";
import { Capturer } from "./save/capture.ts";
import type { StepFiles } from "./save/commit.ts";
import { dcpStep } from "./save/dcp-step.ts";
import { readerOf, type State } from "./state/leaves.ts";

export interface StepFormat {
  /** Opens a step, to tell whether it is complete. */
  readonly open: typeof openSnapshot;
  /** Gives what declares this rank's files. With `copy` they do not refer to the state, and last until the next call. */
  capture(group: ProcessGroup, state: State, iteration: Iteration, copy: boolean): Promise<() => StepFiles<unknown>>;
  load(group: ProcessGroup, place: Place, state: State, options: LoadSettings): Promise<LoadResult>;
  close(): Promise<void>;
}

export function dcpFormat(): StepFormat {
  const capturer = new Capturer();
  return {
    open: openSnapshot,
    async capture(group, state, iteration, copy) {
      const capture = await capturer.capture(group, readerOf(state), iteration, copy);
      return () => dcpStep(capture, group);
    },
    async load(group, place, state, options) {
      const { result, loaded } = await load(group, place, state, options);
      capturer.loaded = loaded;
      return result;
    },
    close: async () => capturer.releaseMemory(),
  };
}
