import { examples } from "../collections.ts";
import { NonFiniteScan } from "../engine/probes.ts";
import type { Entry, TensorEntry } from "../state/entry.ts";
import { isComplex } from "../tensor/dtype.ts";
import type { Findings } from "./findings.ts";
import { locateElement } from "./pieces.ts";

/** Looks for NaN and infinity in readable tensors. A buffer may hold infinity by design, as a mask or a running minimum does. */
export class NonFiniteCheck {
  readonly probes: NonFiniteScan[];
  readonly #entries: TensorEntry[];

  constructor(entries: readonly TensorEntry[]) {
    this.#entries = entries.filter(({ value }) => isComplex(value.dtype) || /^b?float(?!4)/.test(value.dtype));
    this.probes = this.#entries.map(({ name, value }) => new NonFiniteScan({ name, tensor: value }));
  }

  report(findings: Findings, isLearned: (entry: Entry) => boolean): void {
    const excused: string[] = [];
    for (const [index, entry] of this.#entries.entries()) {
      const [{ name, value: tensor }, { nan, positive, negative }] = [entry, this.probes[index]];
      if (nan.count + positive.count + negative.count === 0) continue;
      const isMetric = entry.role?.kind === "other" && tensor.count === 1;
      if (isMetric || (nan.count === 0 && !isLearned(entry))) {
        excused.push(name);
        continue;
      }
      const counts = Object.entries({ NaN: nan.count, infinite: positive.count + negative.count });
      const found = counts.flatMap(([what, count]) => (count > 0 ? `${count} ${what}` : []));
      findings.add({
        kind: "non-finite",
        reason: `it has ${found.join(" and ")} among ${tensor.count} values, the first here`,
        tensor: name,
        ...locateElement(tensor, Math.min(nan.first, positive.first, negative.first)),
        hint: "Training may have diverged; try an earlier step",
      });
    }
    if (excused.length > 0)
      findings.warnings.add(`values that are not finite were taken as meant in ${examples(excused)}`);
  }
}
