import { execFile } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { promisify } from "node:util";
import { PutObjectCommand } from "@aws-sdk/client-s3";
import { transformSync } from "esbuild";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { BUCKET, clientFor, startS3 } from "../s3/server.ts";
import { INPUTS, ROOT, workspaceFor } from "./workspace.ts";

const run = promisify(execFile);
const PAGES = ["README.md", ...fs.readdirSync(path.join(ROOT, "docs")).map((name) => `docs/${name}`)];

const blocksOf = (text, language) =>
  Array.from(text.matchAll(new RegExp(`\`\`\`${language}\n(.*?)\`\`\``, "gs")), ([, block]) => block);

/** An anchor as GitHub makes it from a heading. */
const anchorOf = (heading) =>
  heading
    .toLowerCase()
    .replace(/[^\w\- ]/g, "")
    .replaceAll(" ", "-");

let s3;
beforeAll(async () => {
  s3 = await startS3();
  const client = clientFor(s3.endpoint);
  const staged = path.join(s3.folder, "inputs");
  for (const name of ["runs/llama", "models/llama"]) INPUTS[name](path.join(staged, name));
  for (const Key of fs.readdirSync(staged, { recursive: true })) {
    const file = path.join(staged, Key);
    if (fs.statSync(file).isFile()) {
      await client.send(new PutObjectCommand({ Bucket: BUCKET, Key, Body: fs.readFileSync(file) }));
    }
  }
});
afterAll(() => s3?.stop());

describe.each(PAGES)("%s", (page) => {
  const text = fs.readFileSync(path.join(ROOT, page), "utf8");
  const lines = blocksOf(text, "sh").flatMap((block) => block.replaceAll("\\\n", "").split("\n"));
  const commands = lines.filter((line) => /(^|[ (])restitch /.test(line.split("#")[0]));
  const programs = blocksOf(text, "ts").filter((block) => block.includes('from "restitch"'));

  if (commands.length > 0) {
    test("its commands succeed, one after another", async () => {
      const options = await workspaceFor(text);
      for (const command of commands) {
        const status = await run("bash", ["-eo", "pipefail", "-c", command], options).then(
          () => ({ code: 0, stderr: "" }),
          (error) => error,
        );
        const documented = Number(/#.*\bexits (\d)/.exec(command)?.[1] ?? 0);
        expect(status.code, `${command}\n${status.stderr}`).toBe(documented);
      }
    });
  }

  test.each(programs)("program %$ runs, and prints what its comment says", async (program) => {
    const { code } = transformSync(program, { loader: "ts", target: "node20" });
    const options = await workspaceFor(text);
    const { stdout, stderr } = await run(process.execPath, ["--input-type=module", "--eval", code], options);
    expect(stderr).toBe("");
    const comment = /^ *console\.log.*; \/\/ (.*)/m.exec(program);
    if (comment) expect(stdout.trim()).toBe(comment[1]);
  });

  test("its links lead somewhere", () => {
    const links = Array.from(text.replace(/```.*?```/gs, "").matchAll(/\]\((?!https:)([^)]+)\)/g), ([, link]) => link);
    const broken = links.filter((link) => {
      const [file, anchor] = link.split("#");
      const target = file ? path.join(ROOT, path.dirname(page), file) : path.join(ROOT, page);
      if (!fs.existsSync(target)) return true;
      const headings = anchor ? fs.readFileSync(target, "utf8").match(/(?<=^#+ ).*/gm) : [];
      return anchor && !headings.map(anchorOf).includes(anchor);
    });
    expect(broken).toEqual([]);
  });
});
