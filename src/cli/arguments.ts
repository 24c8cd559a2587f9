import { type Command, InvalidArgumentError, Option } from "commander";
import type { Spelling } from "../option-names.ts";
import { FLOAT_DTYPES, type FloatDType, isFloat } from "../tensor/dtype.ts";

/** The flags that every command takes. */
export interface CommonFlags {
  json?: boolean;
  verbose?: boolean;
}

const DTYPE_ALIASES = new Map([
  ["bf16", "bfloat16"],
  ["fp16", "float16"],
  ["half", "float16"],
  ["fp32", "float32"],
  ["fp64", "float64"],
]);

export function collect(value: string, earlier: string[] = []): string[] {
  return [...earlier, value];
}

export function parseCount(text: string): number {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError("Give a whole number from 1.");
  return Number(text);
}

export function parseNumber(text: string): number {
  if (!/^(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text))
    throw new InvalidArgumentError("Give a number such as 0.001 or 1e-5.");
  return Number(text);
}

/** `5GB` is 5 × 1000³ bytes, as it is for transformers, and `5GiB` is 5 × 1024³. */
export function parseSize(text: string): number {
  const [, number, prefix, binary] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?$/i.exec(text) ?? [];
  if (number === undefined) throw new InvalidArgumentError("Give a size such as 8KB, 64MiB or 5GB.");
  return Math.floor(Number(number) * (binary ? 1024 : 1000) ** (prefix ? "kmgt".indexOf(prefix.toLowerCase()) + 1 : 0));
}

export function parseDType(text: string): FloatDType {
  const name = text.replace(/^torch\./, "");
  const dtype = DTYPE_ALIASES.get(name) ?? name;
  if (!isFloat(dtype)) throw new InvalidArgumentError(`Choose from ${FLOAT_DTYPES.join(", ")}.`);
  return dtype;
}

export function iterationOption(): Option {
  return new Option("--iteration <n>", "which step of a run folder (default: the tracker's)").argParser((text) => {
    if (!/^(\d+|release)$/.test(text)) throw new InvalidArgumentError('Give a whole number, or "release".');
    return text === "release" ? text : Number(text);
  });
}

/** An option of the library, as the flag that sets it. */
export const asFlag: Spelling = (name, value) => {
  const flag = name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
  if (value === false) return `--no-${flag}`;
  if (value === undefined || value === true) return `--${flag}`;
  return Array.from([value].flat(), (it) => `--${flag} ${it}`).join(" ");
};

export function withResources(command: Command): Command {
  return command
    .option("--memory <size>", "the most tensor data to hold at once (default: 64MiB)", parseSize)
    .option("--threads <n>", "the most threads (default: one for each core, up to 8)", parseCount);
}

/** An action whose code loads only when it runs. */
export function lazily<Args extends unknown[]>(load: () => Promise<{ run(...args: Args): Promise<void> }>) {
  return async (...args: Args): Promise<void> => (await load()).run(...args);
}
