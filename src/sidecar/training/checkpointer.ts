// The commands of Python's Checkpointer. A sidecar serves one, and one call at a time.
import { LockstepGroup, type TrainerLink } from "../../comm/lockstep.ts";
import { locate } from "../../storage/locate.ts";
import { Checkpointer, type CheckpointerOptions, type SaveOptions } from "../../training/checkpointer.ts";
import type { LoadOptions } from "../../training/load/options.ts";
import type { State } from "../../training/state/leaves.ts";
import { type Call, inheritedPath } from "../call.ts";
import { trainerState } from "./state.ts";

type Request =
  | { method: "open"; path: string; rank: number; size: number; buffer: number; options: CheckpointerOptions }
  | { method: "canResume" | "committed" }
  | { method: "load"; options: LoadOptions }
  | { method: "save" | "saveAsync"; options: SaveOptions };

let checkpointer: Checkpointer;
let stateIn: (call: Call) => State;
let current: Call;
let committed: Promise<void> | undefined;

const link: TrainerLink = {
  route: (operation, messages) => current.ask("route", { operation, messages }),
  async exchange({ send, receive }) {
    const lengths = receive.map(({ rank, bytes }) => ({ rank, length: bytes.length }));
    const received = await current.ask<Uint8Array[]>("exchange", { send, receive: lengths });
    for (const [index, bytes] of received.entries()) receive[index].bytes.set(bytes);
  },
};

export async function serveCheckpointer(request: Request, call: Call): Promise<unknown> {
  if (request.method === "committed") return committed;
  current = call;
  switch (request.method) {
    case "open": {
      const group = new LockstepGroup(request.rank, request.size, link);
      checkpointer = new Checkpointer(request.path, { ...request.options, group });
      const isUploaded = (await locate(request.path)).storage.uploads !== undefined;
      stateIn = (asked) => trainerState(asked, inheritedPath(request.buffer), isUploaded);
      return undefined;
    }
    case "canResume":
      return checkpointer.canResume();
    case "load":
      return checkpointer.load(stateIn(call), request.options);
    case "save":
      return checkpointer.save(stateIn(call), request.options);
    case "saveAsync":
      ({ committed } = await checkpointer.saveAsync(stateIn(call), request.options));
  }
}
