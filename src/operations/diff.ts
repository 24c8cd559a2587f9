import { type Finding, Findings } from "../checks/findings.ts";
import { openOrExplain } from "../checks/opening.ts";
import { examples } from "../collections.ts";
import { entriesOf } from "../encodings/pickle/values.ts";
import type { Resources } from "../engine/budget.ts";
import type { Progress } from "../engine/execute.ts";
import type { Tolerance } from "../engine/probes.ts";
import { RestitchError } from "../errors.ts";
import { locateSource } from "../formats/locate-source.ts";
import { readRunFolder } from "../formats/run-steps.ts";
import { option } from "../option-names.ts";
import { chooseStep, withWarnings } from "../runs/choose-step.ts";
import { checksOf } from "../state/checks.ts";
import { assertDistinctNames, type Entry } from "../state/entry.ts";
import { matching } from "../state/patterns.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { flatten } from "../state/tree.ts";
import type { Place } from "../storage/place.ts";
import { Tensor } from "../tensor/tensor.ts";
import { type Difference, worstFirst } from "./diff/difference.ts";
import { type Walk, walkValues } from "./diff/objects.ts";
import { compareTensors } from "./diff/tensors.ts";

/** Options of {@link diff}. With a tolerance, floating dtypes may differ too. */
export interface DiffOptions extends Tolerance, Resources {
  /** Compare only the names that match one of these. `*` also matches dots. */
  include?: readonly string[];
  /** Compare the models' weights alone, under the names and in the form that `convert` gives them for Hugging Face. */
  weightsOnly?: boolean;
  /** Which step of each side that is a run folder. By default, the one its tracker names. */
  iteration?: number | "release";
  /** Whether to check stored checksums. The default is true. */
  check?: boolean;
  /** Stops the comparison. */
  signal?: AbortSignal;
  /** Called as bytes are read. */
  onProgress?: (progress: Progress) => void;
}

/** What {@link diff} found. */
export interface DiffResult {
  /** Whether nothing differs, nothing is on one side only, and nothing is damaged. */
  readonly equal: boolean;
  /** How many tensors and objects both sides hold. */
  readonly compared: number;
  /** The names that only the first checkpoint has. */
  readonly onlyInA: readonly string[];
  /** The names that only the second has. */
  readonly onlyInB: readonly string[];
  /** Worst first: shapes, then values by their greatest absolute difference, then dtypes, then objects. */
  readonly differences: readonly Difference[];
  /** Damage met on the way. What it makes unreadable is not compared. */
  readonly findings: readonly Finding[];
  /** What else the user should know. */
  readonly warnings: readonly string[];
}

/**
 * Compares two checkpoints by value, whatever their formats and layouts, in fixed memory.
 *
 * @example
 * ```ts
 * const { equal, differences } = await diff("runs/llama", "out/hf", { weightsOnly: true, rtol: 0.01 });
 * ```
 */
export async function diff(a: string, b: string, options: DiffOptions = {}): Promise<DiffResult> {
  const { include = [], weightsOnly, atol, rtol, check = true, signal, memory, threads, onProgress } = options;
  for (const [name, value] of Object.entries({ atol, rtol })) {
    if (value !== undefined && !(value >= 0 && Number.isFinite(value)))
      throw new RestitchError("invalid", `${name} must be a number from 0, not ${value}`);
  }
  signal?.throwIfAborted();
  const opened = await openBoth([await locateSource(a), await locateSource(b)], options);
  const damage = [new Findings(a), new Findings(b)] as const;
  const result = { equal: false, compared: 0, onlyInA: [], onlyInB: [], differences: [], warnings: [] };
  const found = (): Finding[] => damage.flatMap((side) => side.found);
  if (!opened.every((side): side is Snapshot => !(side instanceof RestitchError))) {
    for (const [side, error] of opened.entries()) if (error instanceof RestitchError) damage[side].catch(error);
    return { ...result, findings: found() };
  }

  const reading = { signal, memory, threads, checkShare: check ? 1 : Number.POSITIVE_INFINITY };
  let sides = opened.map(leaves);
  if (weightsOnly) {
    const { comparableWeights } = await import("./diff/weights.ts");
    sides = await comparableWeights(opened, reading).catch((error) => damage[0].catch(error) ?? []);
    if (found().length > 0) return { ...result, findings: found() };
  }
  if (include.length > 0) {
    const wanted = new Set(matching(sides.flat(), include));
    sides = sides.map((entries) => entries.filter((entry) => wanted.has(entry)));
  }
  for (const [side, entries] of sides.entries()) {
    for (const check of checksOf(opened[side].checks, entries)) if (!check.equal) damage[side].catch(check.failure(""));
    assertDistinctNames(entries, opened[side].origin);
    for (const entry of entries) if (entry.damage) damage[side].addError("unreadable", entry.damage, entry.name);
  }

  const [left, right] = sides.map((entries) => new Map(entries.map((entry) => [entry.name, entry])));
  const walk: Walk = { differences: [], tensors: [] };
  const shared = [...left.values()].filter(({ name }) => right.has(name));
  for (const entry of shared) {
    const other = right.get(entry.name) as Entry;
    if (!entry.damage && !other.damage) walkValues(entry.name, entry.value, other.value, { atol, rtol }, walk);
  }
  const ofTensors = await compareTensors(walk.tensors, damage, { atol, rtol }, { ...reading, onProgress });
  const differences = worstFirst([...ofTensors, ...walk.differences]);
  const [onlyInA, onlyInB] = [namesLackingIn(right, sides[0]), namesLackingIn(left, sides[1])];
  const findings = found();
  const equal = differences.length + onlyInA.length + onlyInB.length + findings.length === 0;
  const warnings = remarks(opened, shared.length, options);
  return { equal, compared: shared.length, onlyInA, onlyInB, differences, findings, warnings };
}

async function openBoth(
  places: Place[],
  { iteration, check, weightsOnly }: DiffOptions,
): Promise<(Snapshot | RestitchError)[]> {
  const isRun = async (place: Place): Promise<boolean> =>
    iteration !== undefined && (await readRunFolder(place)).steps.size > 0;
  const runs = await Promise.all(places.map(isRun));
  const opened = [];
  for (const [side, place] of places.entries()) {
    const takesIteration = runs[side] || !runs[1 - side];
    const chosen = await chooseStep(place, takesIteration ? iteration : undefined);
    const result = await openOrExplain(place, { iteration: chosen.iteration, check, weightsOnly });
    opened.push(result instanceof RestitchError ? result : withWarnings(result, chosen.warnings));
  }
  return opened;
}

/** Formats differ in which containers they enter, so this enters all of them alike. */
function leaves({ entries }: Snapshot): Entry[] {
  return entries.flatMap((entry) =>
    entry.value instanceof Tensor || entry.damage ? entry : flatten(entry.value, [entry.name]),
  );
}

/** An empty dict holds no value, and DCP does not store one. */
function namesLackingIn(other: ReadonlyMap<string, Entry>, entries: readonly Entry[]): string[] {
  return entries.filter(({ name, value }) => !other.has(name) && entriesOf(value)?.size !== 0).map(({ name }) => name);
}

function remarks(snapshots: readonly Snapshot[], shared: number, { weightsOnly, include }: DiffOptions): string[] {
  const warnings = new Set(snapshots.flatMap((snapshot) => snapshot.warnings ?? []));
  const sideFiles = new Set(snapshots.flatMap((snapshot) => [...snapshot.sideFiles.keys()]));
  if (sideFiles.size > 0 && !weightsOnly && !include?.length)
    warnings.add(`side files are not compared (${examples([...sideFiles])})`);
  if (shared === 0 && !weightsOnly)
    warnings.add(`no name is on both sides: ${option("weightsOnly", true)} compares a model with its export`);
  return [...warnings];
}
