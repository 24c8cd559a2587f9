import { type VerifyOptions, type VerifyResult, verifyPlace } from "../checks/verify.ts";
import { locateSource } from "../formats/locate-source.ts";
import { chooseStep } from "../runs/choose-step.ts";
import { findMissingPartAround } from "../runs/steps.ts";
import { Place } from "../storage/place.ts";

export type { VerifyOptions, VerifyResult };

/**
 * Looks for damage in a checkpoint of any format, with no manifest, in fixed memory. Damage is a result, even where
 * it keeps the checkpoint from opening. It throws only if the path is no checkpoint or cannot be reached.
 *
 * @example
 * ```ts
 * const { ok, findings } = await verify("runs/llama");
 * ```
 */
export async function verify(path: string, options: VerifyOptions = {}): Promise<VerifyResult> {
  const place = await locateSource(path);
  const { iteration, warnings } = await chooseStep(place, options.iteration);
  const result = await verifyPlace(place, { ...options, iteration });
  const missing = await findMissingPartAround(place, new Place(place.storage, result.path));
  const findings = [...result.findings];
  if (missing) findings.push({ kind: "unreadable", reason: missing.reason, file: missing.file ?? result.path });
  return { ...result, ok: findings.length === 0, findings, warnings: [...warnings, ...result.warnings] };
}
