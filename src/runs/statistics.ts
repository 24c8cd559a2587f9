// How each weight of a run changes from step to step.
import { isDamage } from "../checks/findings.ts";
import { type ExecuteOptions, examine } from "../engine/execute.ts";
import { canCast } from "../engine/kernels/index.ts";
import { NormScan } from "../engine/norms.ts";
import type { RestitchError } from "../errors.ts";
import { withoutWrappers } from "../models/weights.ts";
import { assertChecksPass, checksOf } from "../state/checks.ts";
import { isTensorEntry, type TensorEntry } from "../state/entry.ts";
import { globMatcher } from "../state/patterns.ts";
import { isWeight, parameterOf } from "../state/roles.ts";
import type { Snapshot } from "../state/snapshot.ts";
import { sameShape } from "../tensor/box.ts";
import { type DType, isFloat, isNarrowFloat } from "../tensor/dtype.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** One weight at one step. NaNs and infinities are counted, and left out of the other figures. */
export interface TensorStatistics {
  readonly name: string;
  readonly dtype: DType;
  /** How many elements it has. */
  readonly count: number;
  /** The root of its mean square. */
  readonly rms: number;
  /** The greatest magnitude. */
  readonly greatest: number;
  readonly nan: number;
  readonly infinite: number;
  /** `‖now - before‖ / ‖before‖`. Missing where the complete step before has no such tensor, or only zeros. */
  readonly change?: number;
  /** The RMS of Adam's second moment, where the step holds that by parameter name. */
  readonly secondMoment?: number;
}

/** The steps that are read side by side. The first of each pass is the last of the pass before. */
export const STEPS_AT_ONCE = 4;

const isMeasurable = ({ value: { dtype, count } }: TensorEntry): boolean =>
  count > 0 && (isFloat(dtype) || (isNarrowFloat(dtype) && canCast(dtype, "float32")));

/** The floating weights that match any of `patterns`, or all of them. */
export function weightsToMeasure({ entries }: Snapshot, patterns: readonly string[]): TensorEntry[] {
  const matchers = (patterns.length > 0 ? patterns : ["*"]).map(globMatcher);
  const weights = entries.filter(isWeight).filter(isTensorEntry).filter(isMeasurable);
  return weights.filter(({ name }) => matchers.some((matches) => matches(name)));
}

function secondMoments({ entries }: Snapshot): Map<string, TensorEntry> {
  const moments = new Map<string, TensorEntry>();
  for (const entry of entries.filter(isTensorEntry).filter(isMeasurable)) {
    const { role } = entry;
    if (role?.kind === "optimizer" && role.state === "exp_avg_sq" && role.parameter !== undefined)
      moments.set(withoutWrappers(role.parameter), entry);
  }
  return moments;
}

/** The statistics of each of `snapshots` in one pass, or the damage that it met. `before` is only compared with. */
export async function measureSteps(
  before: Snapshot | undefined,
  snapshots: readonly Snapshot[],
  patterns: readonly string[],
  options: ExecuteOptions,
): Promise<TensorStatistics[][] | RestitchError> {
  try {
    return await measure(before, snapshots, patterns, options);
  } catch (error) {
    if (!isDamage(error)) throw error;
    return error;
  }
}

async function measure(
  before: Snapshot | undefined,
  snapshots: readonly Snapshot[],
  patterns: readonly string[],
  options: ExecuteOptions,
): Promise<TensorStatistics[][]> {
  // A chain is a weight's versions in consecutive steps.
  type Chain = { name: string; versions: Tensor[]; scan?: NormScan };
  const chains: Chain[] = [];
  let open = new Map<string, Chain>();
  const follow = (snapshot: Snapshot): { entry: TensorEntry; chain: Chain; at: number }[] => {
    const links = weightsToMeasure(snapshot, patterns).map((entry) => {
      const known = open.get(entry.name);
      const goesOn = known && sameShape(known.versions[0].shape, entry.value.shape);
      const chain: Chain = goesOn ? known : { name: entry.name, versions: [] };
      if (!goesOn) chains.push(chain);
      return { entry, chain, at: chain.versions.push(entry.value) - 1 };
    });
    open = new Map(links.map(({ chain }) => [chain.name, chain]));
    return links;
  };
  if (before) follow(before);
  const probes: NormScan[] = [];
  const steps = [];
  for (const snapshot of snapshots) {
    const moments = secondMoments(snapshot);
    const links = follow(snapshot).map((link) => {
      const moment = moments.get(withoutWrappers(parameterOf(link.entry)));
      return { ...link, moment: moment && new NormScan(moment.name, [moment.value]) };
    });
    const scans = links.flatMap(({ moment }) => moment ?? []);
    const read = [...links.map(({ entry }) => entry), ...scans.map(({ slots }) => slots[0])];
    await assertChecksPass(checksOf(snapshot.checks, read), options);
    for (const scan of scans) probes.push(scan);
    steps.push(links);
  }
  for (const chain of chains) {
    chain.scan = new NormScan(chain.name, chain.versions);
    probes.push(chain.scan);
  }
  await examine({ ...options, probes, allow: ["overflow"] });

  return steps.map((links) =>
    links.map(({ entry: { name, value }, chain, at, moment }) => {
      const { norms } = chain.scan as NormScan;
      const { squares, greatest, distance, nan, infinite } = norms[at];
      const { dtype, count } = value;
      const rms = Math.sqrt(squares / Math.max(1, count - nan - infinite));
      const change = norms[at - 1]?.squares > 0 ? Math.sqrt(distance / norms[at - 1].squares) : undefined;
      const secondMoment = moment && Math.sqrt(moment.norms[0].squares / moment.slots[0].tensor.count);
      return { name, dtype, count, rms, greatest, nan, infinite, change, secondMoment };
    }),
  );
}
