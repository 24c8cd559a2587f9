// Messages name options as their reader writes them: `weightsOnly` in a program, `--weights-only` in a shell.

/** What an option is set to in a message. A list stands for an option that may be repeated. */
export type OptionValue = string | number | boolean | readonly string[];

export type Spelling = (name: string, value?: OptionValue) => string;

let spelling: Spelling = (name, value) => `\`${name}${value === undefined ? "" : `: ${JSON.stringify(value)}`}\``;

/** `option("to", "hf")` is `to: "hf"` for the library's callers, and `--to hf` on the command line. */
export function option(name: string, value?: OptionValue): string {
  return spelling(name, value);
}

/** For a front end that owns the process, before it calls the library. */
export function spellOptionsWith(given: Spelling): void {
  spelling = given;
}
