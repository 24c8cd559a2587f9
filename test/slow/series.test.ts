// The commands on a run as a series, through the built CLI.
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import path from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { expect, onTestFinished, test } from "vitest";
import { makeRun, makeTrainingRun } from "../runs/support.ts";
import { attempt, CLI, restitch, start } from "../support/cli.ts";
import { scratch } from "../support/scratch.ts";

test("steps --stats opens with the spike, and its page draws it, with names as text", async () => {
  const markup = '</script><img src=x onerror="alert(1)">';
  const run = await makeTrainingRun({ iteration: 50, name: "layers.2.mlp" }, [markup]);
  const file = path.join(scratch(), "run.html");
  expect(restitch("steps", run, "--stats", "--html", file)).toMatch(/^iteration 50 +layers\.2\.mlp +its change is/);

  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium" });
  onTestFinished(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1200, height: 640 }, offline: true });
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  await page.goto(pathToFileURL(file).href);
  expect(await page.getByLabel("Tensor").inputValue()).toBe("layers.2.mlp");
  const rows = await page.locator(".heat .name").allTextContents();
  expect(rows).toEqual([markup, "layers.0", "layers.1", "layers.2", "layers.3"]);
  await page.locator("canvas").first().click();
  expect(await page.getByLabel("Tensor").inputValue()).toBe(markup);
  await page.getByRole("button", { name: "RMS" }).click();
  expect((await page.locator("polyline").getAttribute("points")).split(" ")).toHaveLength(8);
  expect([await page.locator("img").count(), faults]).toEqual([0, []]);
});

test("watch --json prints a line for each step, and goes on after it is killed", async () => {
  const [run, out] = [await makeRun([1, 2, 3, 4, 5, 6]), scratch()];
  const args = ["watch", run, out, "--to", "dcp", "--json"];
  const { child, ended } = start(args);
  await once(child.stdout, "readable");
  child.kill("SIGKILL");
  const lines = `${(await ended).stdout}\n${restitch(...args, "--once")}`.split("\n").filter(Boolean);
  const told = lines.map((line) => JSON.parse(line).iteration);
  expect(told).toEqual([...new Set(told)]);
  expect(JSON.parse(lines[0])).toMatchObject({ status: "converted", destination: path.join(out, "iter_0000001") });
  expect(fs.readdirSync(out)).toEqual(fs.readdirSync(run).filter((name) => name.startsWith("iter_")));
});

test("show takes patterns and groups, and --config suggests the Hub", async () => {
  const run = await makeTrainingRun();
  const shown = JSON.parse(restitch("show", run, "layers.{0,1}.mlp[0]", "layers.3", "--stats", "--json"));
  expect(Object.keys(shown)).toEqual(["layers.0.mlp[0]", "layers.1.mlp[0]", "layers.3.bias", "layers.3.mlp"]);
  const flags = ["--last", 2, "--weights", "1,0.5", "--to", "hf", "--config", "org/name"];
  expect(attempt("average", run, scratch(), ...flags).stderr).toContain("write hf://org/name");
});

test("bash completes commands and flags, and leaves paths to itself", () => {
  const script = `restitch() { "$NODE" "$CLI" "$@"; }
    eval "$(restitch completion bash)" && complete -p restitch
    restitch complete -- av; restitch complete -- watch a b --on; restitch complete -- watch ru`;
  const { stdout } = spawnSync("bash", ["-c", script], {
    encoding: "utf8",
    env: { ...process.env, NODE: process.execPath, CLI },
  });
  expect(stdout.split("\n").map((line) => line.split("\t")[0])).toEqual([
    expect.stringMatching(/^complete -o default -F /),
    ...["average", ":4", "--once", ":4", ":0", ""],
  ]);
});
