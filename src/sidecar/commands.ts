import type { Command } from "./call.ts";

/** Mirrors a call of the library whose last parameter is its options. */
function mirror(load: () => Promise<(...args: never[]) => unknown>): () => Promise<Command> {
  return async () => {
    const run = (await load()) as (...args: unknown[]) => unknown;
    return ({ args, options }: { args: unknown[]; options: object }, { signal, onProgress }) =>
      run(...args, { ...options, signal, onProgress });
  };
}

const checkpoint = () => import("./files/checkpoint.ts");
const reader = () => import("./files/reader.ts");

/** What Python can call. Each loads its code when it is first used. */
export const COMMANDS: Readonly<Record<string, () => Promise<Command>>> = {
  average: mirror(async () => (await import("../operations/average.ts")).average),
  convert: mirror(async () => (await import("../operations/convert.ts")).convert),
  diff: mirror(async () => (await import("../operations/diff.ts")).diff),
  importCheckpoint: mirror(async () => (await import("../operations/import.ts")).importCheckpoint),
  latest: mirror(async () => (await import("../operations/latest.ts")).latest),
  prune: mirror(async () => (await import("../operations/prune.ts")).prune),
  repair: mirror(async () => (await import("../operations/repair.ts")).repair),
  steps: mirror(async () => (await import("../operations/steps.ts")).steps),
  verify: mirror(async () => (await import("../operations/verify.ts")).verify),
  watch: async () => {
    const { watch } = await import("../operations/watch.ts");
    return ({ args, options }: { args: [string, string]; options: object }, { signal, onProgress, ask }) =>
      watch(...args, { ...options, signal, onProgress, onStep: (step) => ask("step", step) });
  },
  checkpointer: async () => (await import("./training/checkpointer.ts")).serveCheckpointer,
  planReshard: async () => (await import("./training/reshard.ts")).planLiveReshard,
  "checkpoint.open": async () => (await checkpoint()).open,
  "checkpoint.objects": async () => (await checkpoint()).objects,
  "checkpoint.get": async () => (await checkpoint()).get,
  "checkpoint.state": async () => (await checkpoint()).state,
  "checkpoint.read": async () => (await checkpoint()).read,
  "reader.open": async () => (await reader()).open,
  "reader.partRanges": async () => (await reader()).partRanges,
  "reader.object": async () => (await reader()).object,
  "reader.read": async () => (await reader()).read,
  "reader.finish": async () => (await reader()).finish,
};
