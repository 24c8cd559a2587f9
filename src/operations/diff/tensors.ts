import type { Findings } from "../../checks/findings.ts";
import { readableCover } from "../../checks/pieces.ts";
import { checkCoverage, checkPieces } from "../../checks/structure.ts";
import { type ExecuteOptions, examine } from "../../engine/execute.ts";
import { Comparison, type Tolerance } from "../../engine/probes.ts";
import { openContainers } from "../../engine/unpack.ts";
import { formatShape, sameShape, unravel } from "../../tensor/box.ts";
import { isFloat } from "../../tensor/dtype.ts";
import type { Tensor } from "../../tensor/tensor.ts";
import type { Difference } from "./difference.ts";
import type { Walk } from "./objects.ts";

function readableOrReport(name: string, tensor: Tensor, findings: Findings): Tensor | undefined {
  const readable = readableCover(tensor);
  if (readable) return readable;
  checkPieces({ name, tensor }, findings);
  checkCoverage({ name, tensor }, findings);
  return undefined;
}

/** Compares pairs of tensors in one pass. `damage` takes what is wrong with each side. */
export async function compareTensors(
  pairs: Walk["tensors"],
  damage: readonly [Findings, Findings],
  tolerance: Tolerance,
  options: ExecuteOptions,
): Promise<Difference[]> {
  const differences: Difference[] = [];
  const alike = pairs.filter(({ name, a, b }) => {
    // Whoever gives a tolerance expects rounding.
    const isRounding = (tolerance.atol ?? tolerance.rtol) !== undefined && isFloat(a.dtype) && isFloat(b.dtype);
    if (a.dtype !== b.dtype && !isRounding) differences.push({ name, kind: "dtype", a: a.dtype, b: b.dtype });
    if (sameShape(a.shape, b.shape)) return true;
    differences.push({ name, kind: "shape", a: formatShape(a.shape), b: formatShape(b.shape) });
    return false;
  });
  await openContainers(alike.flatMap(({ a, b }) => [a, b]));
  const probes = alike.flatMap(({ name, a, b }) => {
    const [left, right] = [readableOrReport(name, a, damage[0]), readableOrReport(name, b, damage[1])];
    return left && right ? new Comparison({ name, tensor: left }, { name, tensor: right }, tolerance) : [];
  });
  await examine({ ...options, probes, onDamage: (error) => damage[0].addError("checksum", error) }).catch((error) =>
    damage[0].catch(error),
  );
  for (const probe of probes.filter(({ count }) => count > 0)) {
    const [{ name, tensor }] = probe.slots;
    const [absolute, relative] = [probe.absolute, probe.relative].map(({ value, index }) => ({
      value,
      at: unravel(tensor.shape, index),
    }));
    differences.push({ name, kind: "values", count: probe.count, total: tensor.count, absolute, relative });
  }
  return differences;
}
