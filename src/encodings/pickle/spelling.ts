// What Python spells differently in a pickle: Python 2's names, and strings with lone surrogates.
import { PyGlobal } from "./values.ts";

const OLD_MODULES = new Map([
  ["__builtin__", "builtins"],
  ["copy_reg", "copyreg"],
]);
const OLD_BUILTINS = new Map([
  ["xrange", "range"],
  ["unicode", "str"],
  ["long", "int"],
]);

const reversed = (names: Map<string, string>): Map<string, string> =>
  new Map([...names].map(([old, now]) => [now, old]));
const [NEW_MODULES, NEW_BUILTINS] = [reversed(OLD_MODULES), reversed(OLD_BUILTINS)];

/** A global under its Python 3 name. */
export function modernGlobal(module: string, name: string): PyGlobal {
  return new PyGlobal(OLD_MODULES.get(module) ?? module, (module === "__builtin__" && OLD_BUILTINS.get(name)) || name);
}

/** A global as protocol 2 names it. */
export function protocol2Name({ module, name }: PyGlobal): string {
  // Python 3.13 names paths by a private module that no other version has.
  const spelt = module === "pathlib._local" ? "pathlib" : (NEW_MODULES.get(module) ?? module);
  return `${spelt}\n${(module === "builtins" && NEW_BUILTINS.get(name)) || name}\n`;
}

/** UTF-8, in which Python lets surrogates pass, as it must for undecodable file names. */
export function decodeText(bytes: Buffer, start: number, end: number): string {
  const text = bytes.toString("utf8", start, end);
  if (!text.includes("\ufffd")) return text;
  const runs = bytes.toString("latin1", start, end).split(/(\xed[\xa0-\xbf][\x80-\xbf])/);
  const surrogate = (run: string): string =>
    String.fromCharCode(0xd000 | ((run.charCodeAt(1) & 0x3f) << 6) | (run.charCodeAt(2) & 0x3f));
  return runs.map((run, index) => (index % 2 ? surrogate(run) : Buffer.from(run, "latin1").toString())).join("");
}

export function encodeText(text: string): Buffer {
  const runs = text.split(/(\p{Surrogate})/u);
  if (runs.length === 1) return Buffer.from(text);
  const surrogate = (code: number): Buffer => Buffer.of(0xed, 0x80 | ((code >> 6) & 0x3f), 0x80 | (code & 0x3f));
  return Buffer.concat(runs.map((run, index) => (index % 2 ? surrogate(run.charCodeAt(0)) : Buffer.from(run))));
}
