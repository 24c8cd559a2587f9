import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { transformSync } from "esbuild";
import { expect, test } from "vitest";
import { scratch } from "../support/scratch.ts";

const LIBRARY = new URL("../../dist/index.js", import.meta.url);

test.each(["training", "resharding", "megatron-training"])(
  "each snippet of docs/%s.md prints what its comment says",
  (page) => {
    const text = fs.readFileSync(new URL(`../../docs/${page}.md`, import.meta.url), "utf8");
    const snippets = Array.from(text.matchAll(/```ts\n(.*?)```/gs), ([, snippet]) => snippet);
    expect(snippets.length).toBeGreaterThan(1);
    for (const snippet of snippets) {
      const source = snippet.replace('"restitch"', JSON.stringify(LIBRARY));
      const { code } = transformSync(source, { loader: "ts", target: "node20" });
      const env = { ...process.env, FORCE_COLOR: "0" };
      const printed = execFileSync(process.execPath, ["--input-type=module"], { input: code, cwd: scratch(), env });
      expect(String(printed).trim()).toBe(/console\.log.*; \/\/ (.*)/.exec(snippet)[1]);
    }
  },
);
