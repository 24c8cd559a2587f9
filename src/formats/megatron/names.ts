// The numbers of layers and experts in Megatron's names.
import { EMBEDDING, OUTPUT_LAYER } from "../../models/blocks/decoder.ts";
import { STACKS } from "../../models/blocks/registry.ts";
import { LANGUAGE_MODEL } from "../../models/blocks/vision.ts";

/** A pattern that holds at the end of the name of a stack that is itself the list, with no `layers` in it. */
export const AFTER_LIST = `(?<=${STACKS.flatMap(({ name, modules }) => (modules ? name : [])).join("|")})`;

const LAYER = new RegExp(`^(?:language_model\\.)?(.+?)(?:\\.layers|${AFTER_LIST})\\.(\\d+)\\.`);
const EXPERT = /(?<=\.experts\.local_experts\.)\d+(?=\.)/;
const GROUPED_EXPERT = /(?<=\.experts\.)(linear_fc[12]\.(?:weight|bias))(\d+)$/;

export interface LayerName {
  /** Such as `decoder`, or `vision_model.decoder`. */
  readonly stack: string;
  readonly index: number;
  /** What the names in that layer begin with. */
  readonly prefix: string;
}

export function layerOf(name: string): LayerName | undefined {
  const match = LAYER.exec(name);
  return match ? { stack: match[1], index: Number(match[2]), prefix: match[0] } : undefined;
}

export function expertOf(name: string): number | undefined {
  const digits = EXPERT.exec(name)?.[0];
  return digits === undefined ? undefined : Number(digits);
}

/** How many layers each stack has, and how many experts in a layer, by the highest numbers among `names`. */
export function countStacks(names: Iterable<string>): Map<string, { layers: number; experts: number }> {
  const counts = new Map<string, { layers: number; experts: number }>();
  for (const name of names) {
    const { stack = "", index = -1 } = layerOf(name) ?? {};
    const { layers = 0, experts = 0 } = counts.get(stack) ?? {};
    counts.set(stack, { layers: Math.max(layers, index + 1), experts: Math.max(experts, (expertOf(name) ?? -1) + 1) });
  }
  return counts;
}

/** Moves between a rank's own numbers and the model's. */
export function renumber(name: string, layerShift: number, expertShift: number): string {
  return name
    .replace(/(?<=\.layers\.)\d+(?=\.)/, (layer) => String(Number(layer) + layerShift))
    .replace(EXPERT, (expert) => String(Number(expert) + expertShift));
}

/** As the blocks spell it: with `{e}` for an expert's number, and as if the model had no vision tower. */
export function genericName(name: string): string {
  return (name.startsWith(LANGUAGE_MODEL) ? name.slice(LANGUAGE_MODEL.length) : name).replace(EXPERT, "{e}");
}

/** `experts.linear_fc1.weight3`, as grouped GEMM has it, becomes `experts.local_experts.3.linear_fc1.weight`. */
export function ungroupExpert(name: string): string {
  return name.replace(GROUPED_EXPERT, "local_experts.$2.$1");
}

export function groupExpert(name: string): string {
  return name.replace(/(?<=\.experts\.)local_experts\.(\d+)\.(linear_fc[12]\.(?:weight|bias))$/, "$2$1");
}

export function isVocabulary(name: string): boolean {
  return [EMBEDDING, OUTPUT_LAYER].includes(genericName(name));
}

export function isExtraState(name: string): boolean {
  return /_extra_state\d*$/.test(name);
}
