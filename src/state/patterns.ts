import { RestitchError } from "../errors.ts";

/** From the places in a name that the pattern so far can reach, in order, to those that one more token can. */
type Advance = (name: string, starts: readonly number[]) => number[];

const TOKEN = /\*+|\?|\[(!?)((?:\w-\w|\w)+)\]|\{([^{},]*,[^{}]*)\}|.[^*?[{]*/gs;

/**
 * Matches whole names. `*` is any run of characters, dots included; `?` is one; `[0-3]` and `{q,k}` are choices.
 * A regular expression would backtrack, taking the name's length to the power of the number of stars.
 */
export function globMatcher(pattern: string): (name: string) => boolean {
  const match = sequence(pattern);
  // Names may hold brackets and braces themselves, so a pattern always matches its own text.
  return (name) => name === pattern || match(name, [0]).at(-1) === name.length;
}

function sequence(pattern: string): Advance {
  const tokens = Array.from(pattern.matchAll(TOKEN), advanceOver);
  return (name, starts) =>
    tokens.reduce((places, advance) => (places.length > 0 ? advance(name, places) : places), [...starts]);
}

function advanceOver([token, not, set, choices]: RegExpExecArray): Advance {
  if (token[0] === "*") {
    return (name, [first]) => Array.from({ length: name.length + 1 - first }, (_, skipped) => first + skipped);
  }
  if (choices) {
    const options = choices.split(",").map(sequence);
    return (name, starts) => [...new Set(options.flatMap((option) => option(name, starts)))].sort((a, b) => a - b);
  }
  if (token !== "?" && !set)
    return (name, starts) => starts.filter((at) => name.startsWith(token, at)).map((at) => at + token.length);
  const members = set?.replace(/(\w)-(\w)/g, (range, a, b) => (a <= b ? range : ""));
  const character = new RegExp(set ? `[${not ? "^" : ""}${members}]` : ".", "suy");
  return (name, starts) =>
    starts.flatMap((at) => {
      character.lastIndex = at;
      return character.test(name) ? character.lastIndex : [];
    });
}

/** Those of `items` that any pattern matches. A pattern that matches nothing is taken for a mistake. */
export function matching<T extends { name: string }>(
  items: readonly T[],
  patterns: readonly string[],
  file?: string,
): T[] {
  const matchers = patterns.map(globMatcher);
  for (const [index, matches] of matchers.entries()) {
    if (items.some(({ name }) => matches(name))) continue;
    const pattern = patterns[index];
    const wider = globMatcher(`*${pattern}*`);
    const near = items.find(({ name }) => wider(name));
    throw new RestitchError("not-found", `no name matches ${JSON.stringify(pattern)}`, {
      file,
      hint: near
        ? `A pattern must match a whole name, such as ${JSON.stringify(near.name)}: add * where it goes on`
        : "`restitch inspect` lists the names",
    });
  }
  return items.filter(({ name }) => matchers.some((matches) => matches(name)));
}
