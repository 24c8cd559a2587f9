// The process that the Python package starts. It ends when its input has ended and its work is done.
import { spellOptionsWith } from "../option-names.ts";
import { tuneV8 } from "../v8-flags.ts";
import { COMMANDS } from "./commands.ts";
import { encodeFrame, readFrames } from "./frames.ts";
import { type Incoming, serve } from "./serve.ts";

tuneV8();
spellOptionsWith((name, value) => {
  const keyword = name === "from" ? "source" : name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  if (value === undefined) return `\`${keyword}\``;
  return `\`${keyword}=${value === true ? "True" : value === false ? "False" : JSON.stringify(value)}\``;
});

// Python may have been killed, and a save that it handed over must still commit.
process.stdout.on("error", () => {});
process.stderr.on("error", () => {});

void serve(COMMANDS, readFrames(process.stdin) as AsyncIterable<Incoming>, (message) => {
  for (const part of encodeFrame(message)) process.stdout.write(part);
});
