// Gives a checkpoint the names of the job that loads it, with the transforms that `convert` has.
import { Report } from "../../state/report.ts";
import type { Snapshot } from "../../state/snapshot.ts";
import { isModelOnly, type LoadOptions, type LoadSettings } from "./options.ts";

export function hasTransforms({ names, rules, reverse, config }: LoadOptions): boolean {
  return Boolean(names ?? rules ?? config ?? reverse);
}

export async function transformed(stored: Snapshot, settings: LoadSettings): Promise<Snapshot> {
  const { names, rules, reverse, config, allow, memory, threads } = settings;
  const { applyTransforms } = await import("../../transforms/apply.ts");
  const report = new Report(allow);
  const requirements = { torchStateDict: true, weightsOnly: () => isModelOnly(stored.iteration, settings) };
  const reading = { memory, threads, origin: stored.origin };
  const snapshot = await applyTransforms(stored, requirements, {
    options: { names, rules, reverse, config },
    report,
    reading,
  });
  return { ...snapshot, warnings: [...(stored.warnings ?? []), ...report.warnings] };
}
