// Paddle's optimizers name their state after the parameter: `P.moment1_0` when sharded, otherwise `P_moment1_0`.
import { type Entry, type Role, stepName, withRole } from "../../state/entry.ts";

const ACCUMULATOR =
  /^(.+?)(?:_fp32_master_\d+)?[._](moment[12]?|moment2_max|beta[12]_pow_acc|velocity|momentum|inf_norm|mean_square|mean_grad|_avg_squared_(?:grad|update))_\d+$/;
const MASTER = /^(?:.*\.)?master_weights\.(.+)$|^(.+)_fp32_master_\d+$/;
const SHARDED_MASTER = ".w_0";

const TORCH_NAMES = new Map([
  ["moment1", "exp_avg"],
  ["moment2", "exp_avg_sq"],
  ["moment2_max", "max_exp_avg_sq"],
  ["velocity", "momentum_buffer"],
]);

/** Marks optimizer state. The other entries get their roles as in any checkpoint. */
export function withOptimizerRoles(entries: readonly Entry[]): Entry[] {
  const names = new Set(entries.map(({ name }) => name));
  const roleOf = ({ name, path }: Entry): Role | undefined => {
    const key = stepName(path.at(-1) ?? "");
    const [, parameter, state] = ACCUMULATOR.exec(key) ?? [];
    if (state) return { kind: "optimizer", parameter, state: TORCH_NAMES.get(state) ?? state };
    const master = MASTER.exec(name);
    if (master) return { kind: "optimizer", parameter: master[1] ?? MASTER.exec(key)?.[2], state: "param" };
    // `linear_0.w_0` is also the internal name of a weight, so only its neighbours can show that this is a master.
    const stem = name.slice(0, -SHARDED_MASTER.length);
    if (name.endsWith(SHARDED_MASTER) && (names.has(`${stem}.moment1_0`) || names.has(stem)))
      return { kind: "optimizer", parameter: key.slice(0, -SHARDED_MASTER.length), state: "param" };
    return path.includes("LR_Scheduler") ? { kind: "optimizer" } : undefined;
  };
  return entries.map((entry) => withRole(entry, roleOf(entry)));
}
