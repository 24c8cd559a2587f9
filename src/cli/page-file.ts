// Writes a self-contained HTML page. Scripts and styles are in page/, and the build puts them in dist/bin.
import { createHash } from "node:crypto";
import fs from "node:fs";
import { RestitchError } from "../errors.ts";
import { locate } from "../storage/locate.ts";
import { printable, say } from "./output.ts";

type Script = "page" | "series";

/** Refuses to put the page over another kind of file, as `--html model.safetensors` would. */
export async function pageAt(path: string): Promise<{ write(script: Script, data: unknown): Promise<void> }> {
  const place = await locate(path);
  const info = await place.stat();
  if (info && !(info.kind === "file" && (info.size === 0 || /\.html?$/i.test(path)))) {
    throw new RestitchError("exists", "it is already there, and is not an HTML page", {
      file: path,
      hint: "Give --html the name of the page to write, such as report.html",
    });
  }
  return {
    async write(script, data) {
      await place.replace(pageText(script, data), { sync: false });
      say(`Wrote ${printable(path)}`);
    },
  };
}

function pageText(name: Script, content: unknown): string {
  const [script, style] = [`${name}.js`, "page.css"].map((file) =>
    fs.readFileSync(new URL(`../bin/${file}`, import.meta.url), "utf8"),
  );
  const allow = (text: string): string => `'sha256-${createHash("sha256").update(text).digest("base64")}'`;
  // All that comes from the checkpoint is in this JSON, where no tag can begin, and the script uses it only as text.
  const data = JSON.stringify(content).replaceAll("<", "\\u003c");
  return `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src ${allow(script)}; style-src ${allow(style)}">
<title>restitch</title>
<style>${style}</style>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">${data}</script>
<script>${script}</script>
</html>
`;
}
