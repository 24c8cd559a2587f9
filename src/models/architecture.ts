/** All that decides a decoder's logits, besides its weights. Every framework's config translates to this and from it. */
export interface Architecture {
  readonly layers: number;
  readonly hiddenSize: number;
  readonly heads: number;
  readonly keyValueHeads: number;
  readonly headSize: number;
  /** The inner width of a dense layer's MLP. */
  readonly ffnSize: number;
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
  /** Whether each head's queries and keys are normalised. */
  readonly qkNorm: boolean;
  /** Without it, positions are learned. */
  readonly rope?: Rope;
  readonly window?: Window;
  readonly experts?: Experts;
}

export interface Rope {
  readonly base: number;
  readonly scaling?: { readonly type: "llama3" | "linear"; readonly factor: number };
}

/** Megatron lets only the factor of Llama 3's scaling vary. */
export const LLAMA3_SCALING = { low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192 };

export interface Window {
  /** How many tokens a token attends to, itself included. */
  readonly size: number;
  /** For each layer, whether it has the window. */
  readonly layers: readonly boolean[];
}

export interface Experts {
  readonly count: number;
  readonly perToken: number;
  readonly ffnSize: number;
  /** Whether the chosen experts' weights sum to 1. */
  readonly normalized: boolean;
  /** For each layer, whether it has experts. */
  readonly layers: readonly boolean[];
}

export function eachLayer(layers: number, test: (layer: number) => boolean = () => true): boolean[] {
  return Array.from({ length: layers }, (_, layer) => test(layer));
}

export function slidingWindow(size: number | undefined, layers: readonly boolean[]): Window | undefined {
  return size !== undefined && layers.includes(true) ? { size, layers } : undefined;
}

/** The properties that affect logits, as text, by dotted name. */
function traits(architecture: Architecture): Map<string, string> {
  const found = new Map<string, string>();
  const visit = (value: unknown, name: string): void => {
    if (Array.isArray(value)) found.set(name, value.map(Number).join(""));
    else if (typeof value === "object" && value !== null) {
      for (const [key, inner] of Object.entries(value)) visit(inner, name ? `${name}.${key}` : key);
    } else if (value !== undefined) found.set(name, String(value));
  };
  visit(architecture, "");
  if (architecture.rope) found.delete("maxPositions");
  if (architecture.experts?.layers.every(Boolean)) found.delete("ffnSize");
  return found;
}

/** How two models would differ in their logits, as in `rope.base: 10000 against 500000`. */
export function differences(one: Architecture, other: Architecture): string[] {
  const [a, b] = [traits(one), traits(other)];
  return [...new Set([...a.keys(), ...b.keys()])]
    .filter((name) => a.get(name) !== b.get(name))
    .map((name) => `${name}: ${a.get(name) ?? "none"} against ${b.get(name) ?? "none"}`);
}
