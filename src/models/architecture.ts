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
  /** Whether a norm multiplies by one more than its weight. */
  readonly zeroCenteredNorms?: boolean;
  /** Whether the output of attention and of the MLP is normalised too. */
  readonly sandwichNorms?: boolean;
  /** `clamped-swiglu` is gpt-oss's. */
  readonly activation: "swiglu" | "clamped-swiglu" | "geglu" | "gelu" | "tanh-gelu" | "squared-relu";
  /** Which linear layers have a bias. */
  readonly bias: "none" | "qkv" | "all";
  /** Without it or `noPositions`, positions are learned. */
  readonly rope?: Rope;
  readonly noPositions?: boolean;
  /** Whether it is Megatron's hybrid model, whose layers are each attention, Mamba, an MLP or experts alone. */
  readonly hybrid?: boolean;
  /** What a vision-language model has before its language model. */
  readonly tower?: Tower;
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

export interface Tower {
  readonly depth: number;
  readonly hiddenSize: number;
  readonly heads: number;
  readonly ffnSize: number;
  /** A patch has these channels and frames, and is `patchSize` pixels square. */
  readonly channels: number;
  readonly frames: number;
  readonly patchSize: number;
  /** How many patches, along each side, make one token. */
  readonly merge: number;
  readonly positions: number;
  /** The layers whose output also goes to the language model's first layers. */
  readonly deepLayers: readonly number[];
  /** The ids that mark images and videos in the text, by their names in a config. */
  readonly tokens: Readonly<Record<string, number>>;
}

export interface Rope {
  readonly base: number;
  /** The share of each head that is rotated, if not all. */
  readonly fraction?: number;
  /** How many frequencies go by an image token's frame, its row and its column. */
  readonly sections?: readonly number[];
  readonly scaling?: { readonly type: "llama3" | "linear"; readonly factor: number } | Yarn;
}

export interface Yarn {
  readonly type: "yarn";
  readonly factor: number;
  readonly originalPositions: number;
  readonly betaFast: number;
  readonly betaSlow: number;
  /** Whether the ends of the ramp are rounded to whole dimensions. */
  readonly truncate: boolean;
  readonly mscale: number;
  readonly mscaleAllDim: number;
}

export const YARN_DEFAULTS = { originalPositions: 4096, betaFast: 32, betaSlow: 1 };

export const learnsPositions = (model: Pick<Architecture, "rope" | "noPositions">): boolean =>
  !model.rope && !model.noPositions;

/** Megatron lets only the factor of Llama 3's scaling vary. */
export const LLAMA3_SCALING = { low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192 };

export function eachLayer(layers: number, test: (layer: number) => boolean = () => true): boolean[] {
  return Array.from({ length: layers }, (_, layer) => test(layer));
}

/** The properties that affect logits, as text, by dotted name. */
function traits({ stacks, ...shared }: Architecture): Map<string, string> {
  const found = new Map<string, string>();
  const visit = (value: unknown, name: string): void => {
    if (Array.isArray(value)) found.set(name, value.map(Number).join(typeof value[0] === "number" ? "," : ""));
    else if (typeof value === "object" && value !== null) {
      for (const [key, inner] of Object.entries(value)) visit(inner, name ? `${name}.${key}` : key);
    } else if (value !== undefined) found.set(name, String(value));
  };
  visit(shared, "");
  if (!learnsPositions(shared)) found.delete("maxPositions");
  for (const [stack, { count, blocks }] of Object.entries(stacks)) {
    const used = Object.entries(blocks).filter(([, { layers }]) => layers.includes(true));
    if (stack === "decoder") visit({ layers: count, ...Object.fromEntries(used) }, "");
    else visit(count, `${stack}.layers`);
  }
  return found;
}

/** How two models would differ in their logits, as in `rope.base: 10000 against 500000`. */
export function differences(one: Architecture, other: Architecture): string[] {
  const [a, b] = [traits(one), traits(other)];
  return [...new Set([...a.keys(), ...b.keys()])]
    .filter((name) => (a.get(name) ?? "false") !== (b.get(name) ?? "false"))
    .map((name) => `${name}: ${a.get(name) ?? "none"} against ${b.get(name) ?? "none"}`);
}
