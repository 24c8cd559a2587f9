import { Comparison, type Tolerance } from "../engine/probes.ts";
import type { ValueCheck } from "../state/checks.ts";
import type { TensorEntry } from "../state/entry.ts";
import { formatShape, sameShape } from "../tensor/box.ts";
import type { DType } from "../tensor/dtype.ts";
import type { Findings } from "./findings.ts";
import { locateElement, readableCover } from "./pieces.ts";

/** One unit in the last place, since an optimizer may round stochastically, and some flush subnormals to zero. */
export const ROUNDING: Partial<Record<DType, Required<Tolerance>>> = {
  bfloat16: { rtol: 2 ** -7, atol: 2 ** -126 },
  float16: { rtol: 2 ** -10, atol: 2 ** -14 },
};

export function isMaster({ role, value }: TensorEntry): boolean {
  return role?.kind === "optimizer" && role.state === "param" && value.dtype === "float32";
}

/** Holds 16-bit weights to their float32 masters: by the reader's own checks where it has any, and else by roles. */
export class MasterCheck {
  /** Each compares a master, its second tensor, with a weight. */
  readonly probes: Comparison[] = [];
  readonly #checks = new Map<Comparison, ValueCheck>();

  /** The entries must be readable, and the checks' containers open. */
  constructor(entries: readonly TensorEntry[], checks: readonly ValueCheck[] = []) {
    for (const check of checks) {
      const [master, weight] = check.equal?.map(readableCover) ?? [];
      if (!master || !weight) continue;
      const [name = "a weight"] = check.guards;
      const comparison = new Comparison({ name, tensor: weight }, { name, tensor: master });
      this.#checks.set(comparison, check);
      this.probes.push(comparison);
    }
    const guarded = new Set(checks.flatMap(({ guards }) => guards));
    // Where two models have a parameter of one name, such as a model and its average, the master's owner is unknown.
    const weights = new Map<string | undefined, TensorEntry | undefined>();
    for (const entry of entries) {
      if (entry.role?.kind === "weight")
        weights.set(entry.role.parameter, weights.has(entry.role.parameter) ? undefined : entry);
    }
    for (const { name, role, value: master } of entries.filter(isMaster)) {
      const weight = role?.kind === "optimizer" && !guarded.has(name) ? weights.get(role.parameter) : undefined;
      const tolerance = weight && ROUNDING[weight.value.dtype];
      if (!tolerance || !sameShape(master.shape, weight.value.shape)) continue;
      this.probes.push(
        new Comparison({ name: weight.name, tensor: weight.value }, { name, tensor: master }, tolerance),
      );
    }
  }

  report(findings: Findings): void {
    for (const comparison of this.probes.filter(({ count }) => count > 0)) {
      const { slots, count, absolute } = comparison;
      const [weight, master] = slots;
      const { region, file } = locateElement(master.tensor, absolute.index);
      const where = `in ${count} of ${master.tensor.count} elements, most at ${formatShape(region.offset)}`;
      const { reason, tensor, hint } = this.#checks.get(comparison)?.failure(where) ?? {
        reason: `its float32 master, rounded to ${weight.tensor.dtype}, differs from the stored weight ${where}`,
        tensor: weight.name,
        hint: "The optimizer state is from another step than the weights, or was stored out of place",
      };
      findings.add({ kind: "masters", reason, file, tensor, region, hint });
    }
  }
}
