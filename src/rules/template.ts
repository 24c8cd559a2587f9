// Name patterns with captures. One pattern both matches names and makes them, which lets rules run backwards.
import { RestitchError } from "../errors.ts";

export type Captures = ReadonlyMap<string, string>;

interface Hole {
  /** `*1` for the first star, the choices for a choice, and otherwise the name in braces. */
  readonly key: string;
  readonly expression: string;
  readonly shift: number;
}

const escaped = (text: string): string => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

export class Template {
  readonly text: string;
  readonly keys: ReadonlySet<string>;
  private readonly literals: string[];
  private readonly holes: Hole[];
  private readonly expression: RegExp;

  constructor(text: string) {
    const tokens = text.split(/(\*+|\{[^{}]*\})/);
    let stars = 0;
    this.text = text;
    this.literals = tokens.filter((_, index) => index % 2 === 0);
    this.holes = tokens
      .filter((_, index) => index % 2 === 1)
      .map((token) => (token[0] === "*" ? { key: `*${++stars}`, expression: ".*", shift: 0 } : braced(token)));
    if (this.literals.some((literal) => /[{}]/.test(literal))) {
      throw new RestitchError("invalid", `the braces of ${JSON.stringify(text)} do not pair`);
    }
    this.keys = new Set(this.holes.map(({ key }) => key));
    this.expression = new RegExp(`^${this.weave(escaped, ({ expression }) => `(${expression})`)}$`, "s");
  }

  match(name: string): Captures | undefined {
    if (this.holes.length === 0) return name === this.text ? new Map() : undefined;
    const found = this.expression.exec(name);
    if (!found) return undefined;
    const captures = new Map<string, string>();
    for (const [index, { key, shift }] of this.holes.entries()) {
      const value = shift === 0 ? found[index + 1] : String(Number(found[index + 1]) - shift);
      if ((shift !== 0 && Number(value) < 0) || (captures.get(key) ?? value) !== value) return undefined;
      captures.set(key, value);
    }
    return captures;
  }

  fill(captures: Captures): string {
    return this.weave(String, ({ key, shift }) => {
      const value = captures.get(key) as string;
      if (shift === 0) return value;
      if (/^\d+$/.test(value) && Number(value) + shift >= 0) return String(Number(value) + shift);
      throw new RestitchError("invalid", `{${key}} is ${value} here, which cannot be shifted by ${shift}`);
    });
  }

  private weave(literal: (text: string) => string, hole: (hole: Hole) => string): string {
    return this.literals
      .map((text, index) => (index === 0 ? "" : hole(this.holes[index - 1])) + literal(text))
      .join("");
  }
}

function braced(token: string): Hole {
  const key = token.slice(1, -1);
  if (key.includes(",")) return { key, expression: key.split(",").map(escaped).join("|"), shift: 0 };
  const [, name, shift = "0"] = /^([A-Za-z_]\w*)([+-]\d+)?$/.exec(key) ?? [];
  if (name === undefined) {
    const hint = "Write {name}, {name+1} or {one,other}";
    throw new RestitchError("invalid", `${token} is neither a capture nor a choice`, { hint });
  }
  return { key: name, expression: Number(shift) === 0 ? "[^.]+" : "\\d+", shift: Number(shift) };
}
