import { RestitchError } from "../errors.ts";

/** Matches whole names. `*` is any run of characters, dots included; `?` is one; `[0-3]` and `{q,k}` are choices. */
export function globMatcher(pattern: string): (name: string) => boolean {
  const expression = new RegExp(`^(?:${translate(pattern)})$`, "su");
  // Names may hold brackets and braces themselves, so a pattern always matches its own text.
  return (name) => name === pattern || expression.test(name);
}

function translate(pattern: string): string {
  return pattern.replace(
    /\*+|\?|\[(!?)((?:\w-\w|\w)+)\]|\{([^{}]*,[^{}]*)\}|[\\^$.+()[\]{}|/]/g,
    (token, not, set, choices) => {
      if (token[0] === "*") return ".*";
      if (token === "?") return ".";
      if (set)
        return `[${not ? "^" : ""}${set.replace(/(\w)-(\w)/g, (range: string, a: string, b: string) => (a <= b ? range : ""))}]`;
      return choices ? `(?:${choices.split(",").map(translate).join("|")})` : `\\${token}`;
    },
  );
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
