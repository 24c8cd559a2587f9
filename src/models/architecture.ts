/** All that decides a model's logits, besides its weights. Every framework's config translates to this and from it. */
export interface Architecture {
  readonly hiddenSize: number;
  /** Without padding. */
  readonly vocabulary: number;
  readonly maxPositions: number;
  /** Whether the output layer is the embedding. */
  readonly tied: boolean;
  readonly norm: "rms" | "layer";
  readonly normEpsilon: number;
  readonly activation: "swiglu" | "gelu" | "tanh-gelu";
  /** Which linear layers have a bias. */
  readonly bias: "none" | "qkv" | "all";
  /** Without it, positions are learned. */
  readonly rope?: Rope;
  /** By each stack's name. */
  readonly stacks: { readonly decoder: Layers; readonly [name: string]: Layers };
}

export interface Layers {
  readonly count: number;
  /** The settings of each block, by its name. */
  readonly blocks: Readonly<Record<string, Placed>>;
}

/** A block's settings, and for each layer whether it has the block. */
export type Placed<Settings = object> = Settings & { readonly layers: readonly boolean[] };

export interface Rope {
  readonly base: number;
  readonly scaling?: { readonly type: "llama3" | "linear"; readonly factor: number };
}

/** Megatron lets only the factor of Llama 3's scaling vary. */
export const LLAMA3_SCALING = { low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192 };

export function eachLayer(layers: number, test: (layer: number) => boolean = () => true): boolean[] {
  return Array.from({ length: layers }, (_, layer) => test(layer));
}

/** The properties that affect logits, as text, by dotted name. */
function traits({ stacks, ...shared }: Architecture): Map<string, string> {
  const found = new Map<string, string>();
  const visit = (value: unknown, name: string): void => {
    if (Array.isArray(value)) found.set(name, value.map(Number).join(""));
    else if (typeof value === "object" && value !== null) {
      for (const [key, inner] of Object.entries(value)) visit(inner, name ? `${name}.${key}` : key);
    } else if (value !== undefined) found.set(name, String(value));
  };
  visit(shared, "");
  if (shared.rope) found.delete("maxPositions");
  for (const [stack, { count, blocks }] of Object.entries(stacks)) {
    const used = Object.entries(blocks).filter(([, { layers }]) => layers.includes(true));
    visit({ layers: count, ...Object.fromEntries(used) }, stack === "decoder" ? "" : stack);
  }
  return found;
}

/** How two models would differ in their logits, as in `rope.base: 10000 against 500000`. */
export function differences(one: Architecture, other: Architecture): string[] {
  const [a, b] = [traits(one), traits(other)];
  return [...new Set([...a.keys(), ...b.keys()])]
    .filter((name) => a.get(name) !== b.get(name))
    .map((name) => `${name}: ${a.get(name) ?? "none"} against ${b.get(name) ?? "none"}`);
}
