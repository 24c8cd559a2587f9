// Another framework's Adam, in the groups that Megatron makes: with weight decay, without, and `--decoupled-lr`'s.
import { dict, float, itemsOf, numberOf, type PyDict, type PyValue } from "../../encodings/pickle/values.ts";
import { RestitchError } from "../../errors.ts";
import { MASTER } from "../../state/optimizer.ts";
import type { Report } from "../../state/report.ts";
import type { OptimizerSettings } from "../../state/snapshot.ts";
import type { Args } from "./args.ts";
import { type GroupMember, isDecayed } from "./groups.ts";
import { withoutOptimizer } from "./modules.ts";
import { isVocabulary } from "./names.ts";

type Member = GroupMember & { readonly states: readonly string[] };

const ADAM_STATES = [MASTER, "exp_avg", "exp_avg_sq"];

/** Both the rate now and the one that a schedule starts from. */
const rates = (options: PyDict): PyValue[] => [options.get("lr") ?? null, peakRate(options)];
const peakRate = (options: PyDict): PyValue => options.get("initial_lr") ?? options.get("lr") ?? null;
const decayOf = (options: PyDict): number => numberOf(options.get("weight_decay")) ?? 0;
const asText = (values: readonly (PyValue | undefined)[]): string => values.map((it) => numberOf(it)).join("/");

/** `decoupledRate` is set where the embedding and the output layer have a rate of their own. */
export function regroupAdam(
  { groups }: OptimizerSettings,
  members: readonly Member[],
  args: Args,
  report: Report,
): { groups: PyDict[]; decoupledRate?: PyValue } {
  const byName = new Map(groups.flatMap(({ parameters, options }) => parameters.map((name) => [name, options])));
  const decayed = members.filter((member) => isDecayed(member, args));
  const base = byName.get((decayed.find(({ name }) => !isVocabulary(name)) ?? decayed[0])?.name) ?? groups[0].options;
  const optionsOf = ({ name }: Member): PyDict => byName.get(name) ?? base;
  for (const member of members) assertAdam(member, optionsOf(member));

  const refuse = (reason: string, tensor?: string): void =>
    report.refuseUnlessAllowed("optimizer-settings", reason, { tensor, hint: withoutOptimizer() });
  const assertShared = (what: string, among: readonly Member[], model: PyDict, of: (it: PyDict) => string): void => {
    const other = among.find((member) => of(optionsOf(member)) !== of(model));
    if (other)
      refuse(`its ${what} is ${of(optionsOf(other))}, and Megatron would resume it with ${of(model)}`, other.name);
  };
  const rate = (options: PyDict): string => [...new Set(asText(rates(options)).split("/"))].join(" from ");
  const vocabulary = members.filter(({ name }) => isVocabulary(name));
  const others = members.filter(({ name }) => !isVocabulary(name));
  const own = vocabulary.length > 0 ? optionsOf(vocabulary[0]) : base;
  const isDecoupled = asText([peakRate(own)]) !== asText([peakRate(base)]);
  assertShared("learning rate", vocabulary, isDecoupled ? own : base, rate);
  assertShared("learning rate", others, base, rate);
  assertShared("weight decay", decayed, base, (options) => String(decayOf(options)));
  assertShared("betas/eps", members, base, (it) => asText([...(itemsOf(it.get("betas")) ?? []), it.get("eps")]));

  const used = [...new Set(members.map(optionsOf))];
  if (used.some((options) => options.get("decoupled_weight_decay") === false && decayOf(options) !== 0))
    refuse("its Adam adds weight decay to the gradient as an L2 penalty, and Megatron's decouples it as AdamW does");
  if (used.some((options) => options.get("bias_correction") === false || options.get("correct_bias") === false))
    refuse("its Adam has no bias correction, and Megatron's always has");
  const exempt = members.filter((member) => !isDecayed(member, args) && decayOf(optionsOf(member)) !== 0);
  if (exempt.length > 0)
    report.warn(
      `Megatron decays no norms or biases: ${exempt.length} parameters, such as ${exempt[0].name}, lose their decay`,
    );

  const group = (changes: Record<string, PyValue>): PyDict =>
    new Map([...base, ...dict({ bias_correction: true, ...changes })]);
  const decoupled = group({ wd_mult: float(1), lr: rates(own)[0], max_lr: peakRate(own) });
  const [withDecay, without] = [group({ wd_mult: float(1) }), group({ wd_mult: float(0), weight_decay: float(0) })];
  if (!isDecoupled) return { groups: [withDecay, without] };
  return { groups: [withDecay, decoupled, without], decoupledRate: peakRate(own) };
}

/** Adamax, Lion, RAdam and LAMB have betas too. The last two even keep the same state, and only their options tell. */
function assertAdam({ name, states }: Member, options: PyDict): void {
  const isRAdam = options.has("foreach") && !options.has("amsgrad");
  const isLamb = options.has("grad_averaging") || options.has("max_coeff");
  const isVariant = isRAdam || isLamb || ["amsgrad", "maximize"].some((option) => options.get(option) === true);
  const hasAdamState = states.length === ADAM_STATES.length && states.every((state) => ADAM_STATES.includes(state));
  if (options.has("betas") && hasAdamState && !isVariant) return;
  const kept = states.filter((state) => state !== MASTER).join(", ") || "nothing";
  const reason = `of other frameworks' optimizers, only Adam and AdamW can be handed to Megatron, and this one keeps ${kept}`;
  throw new RestitchError("unsupported", reason + (isVariant ? " but updates in another way" : ""), {
    tensor: name,
    hint: withoutOptimizer(),
  });
}
