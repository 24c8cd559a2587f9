// The page of `inspect --html`, in Chromium.
import fs from "node:fs";
import path from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { along, counting, saveDcp, saveTorch, sparseSafetensors, zeros } from "../support/checkpoints.ts";
import { attempt, restitch } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

let browser;
beforeAll(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium" });
});
afterAll(() => browser?.close());

/** The test fails if the page reports an error, opens a dialog or asks for anything but itself. */
async function pageOf(source, ...flags) {
  const file = path.join(scratch(), "report.html");
  restitch("inspect", source, "--html", file, ...flags);
  const page = await browser.newPage({ viewport: { width: 1440, height: 1000 }, offline: true });
  const [url, faults] = [pathToFileURL(file).href, []];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("dialog", (dialog) => dialog.dismiss().then(() => faults.push("a dialog")));
  page.on("request", (request) => request.url() === url || faults.push(request.url()));
  onTestFinished(async () => {
    await page.close();
    expect(faults).toEqual([]);
  });
  await page.goto(url);
  await page.locator(".map > *").first().waitFor();
  return page;
}

const textsOf = (page, selector) => page.locator(selector).allTextContents();
const namesIn = (page) => textsOf(page, ".tensors .name");
const search = (page, query) => page.getByRole("searchbox").fill(query);
const cell = (page, label) => page.locator(".cell", { has: page.getByText(label, { exact: true }) });

function layered() {
  const layer = { attn: zeros([4, 8]), mlp: zeros([12, 8]) };
  const model = { embed: zeros([8, 8], "bfloat16"), layers: [layer, layer, layer] };
  return saveDcp(scratch(), { model, step: 7 }, along(0, 2));
}

test("the table is searched by words, types and patterns, and sorted", async () => {
  const page = await pageOf(await layered());
  expect(await textsOf(page, "dd")).toEqual(["dcp", "7", "2", "448", "1.66 kB"]);
  for (const [query, names] of [
    ["MLP .1.", ["model.layers.1.mlp"]],
    ["bfloat16", ["model.embed"]],
    ["*.{0,2}.attn", ["model.layers.0.attn", "model.layers.2.attn"]],
    ["step", []],
  ]) {
    await search(page, query);
    expect(await namesIn(page)).toEqual(names);
  }
  expect(await textsOf(page, ".objects .row > *")).toEqual(["step", "7"]);
  await search(page, "");
  await page.getByRole("button", { name: "Size" }).click();
  expect((await namesIn(page)).slice(0, 3)).toEqual([0, 1, 2].map((layer) => `model.layers.${layer}.mlp`));
});

test("the map folds layers, gives areas by bytes, and zooms", async () => {
  const page = await pageOf(await layered());
  const [mlp, attn] = await Promise.all(["mlp", "attn"].map((label) => cell(page, label).boundingBox()));
  expect((mlp.width * mlp.height) / (attn.width * attn.height)).toBeCloseTo(3, 1);
  await cell(page, "attn").click();
  expect(await textsOf(page, ".tally")).toEqual(["3 tensors · 384 B"]);
  await cell(page, "2.attn").click();
  expect(await textsOf(page, ".detail h2")).toEqual(["model.layers.2.attn"]);
  await page.getByRole("button", { name: "model", exact: true }).click();
  expect(await namesIn(page)).toHaveLength(7);
});

test("each piece of a tensor cut two ways is drawn where it lies, in its rank's colour", async () => {
  const [{ source }, name] = [fixture("dcp/fsdp2-tp-llama"), "model.model.layers.0.mlp.down_proj.weight"];
  const { shape, shards } = JSON.parse(restitch("inspect", source, name, "--shards", "--json")).tensors[name];
  const page = await pageOf(source);
  await page.getByRole("button", { name: "Optimizer" }).click();
  await search(page, "down_proj");
  expect(await namesIn(page)).toEqual([name]);
  const canvas = page.locator("figure canvas");
  const { width, height } = await canvas.boundingBox();
  const colours = new Set();
  for (const { offset, file } of shards) {
    const position = { x: (width * offset[1]) / shape[1] + 9, y: (height * offset[0]) / shape[0] + 9 };
    await canvas.hover({ position });
    expect(await page.locator(".tip").textContent()).toContain(`rank ${file[2]} · ${file}`);
    colours.add(
      await canvas.evaluate((it, { x, y }) => it.getContext("2d").getImageData(x, y, 1, 1).data.join(), position),
    );
  }
  expect([colours.size, colours.has("0,0,0,0")]).toEqual([4, false]);
});

test("names and values stay text", async () => {
  const names = ["</script><img src=x onerror=alert(1)>", "<!--<script>", '"><b>&amp;', "__proto__", "$&", "模型"];
  const tensors = Object.fromEntries([...names, "\x1b[2J\u202e"].map((name) => [name, counting([2])]));
  const page = await pageOf(await saveTorch(path.join(scratch(), "<img>.pt"), { ...tensors, note: names[0] }));
  expect(await namesIn(page)).toEqual([...names, "\\u001b[2J\\u202e"]);
  expect(await textsOf(page, ".objects code")).toEqual([`'${names[0]}'`]);
  expect(await page.locator("img").count()).toBe(0);
});

test("only what is in view of 50,000 tensors is drawn, and the last can be reached", async () => {
  const file = path.join(scratch(), "many.safetensors");
  sparseSafetensors(file, Object.fromEntries(Array.from({ length: 50_000 }, (_, at) => [`w${at}`, 1])));
  const page = await pageOf(file);
  expect(await page.locator("body *").count()).toBeLessThan(1000);
  await page.locator(".tensors").evaluate((list) => list.scrollTo(0, list.scrollHeight));
  await page.getByTitle("w49999").click();
  await page.keyboard.press("ArrowUp");
  expect(await textsOf(page, ".detail h2")).toEqual(["w49998"]);
});

test.each([
  "torch-save/views",
  "torch-save/bare-tensor",
  "dcp/objects",
  "deepspeed/zero3_fp32_dp3",
  "megatron/dist-moe-ep2",
])("every tensor of %s can be shown", async (name) => {
  const { source } = fixture(name);
  const names = Object.keys(JSON.parse(restitch("inspect", source, "--json")).tensors);
  const page = await pageOf(source);
  const shown = await page.locator(".tensors").evaluate(
    (list, count) =>
      Array.from({ length: count }, () => {
        const { textContent } = document.querySelector(".detail h2");
        list.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
        return textContent;
      }),
    names.length,
  );
  expect(shown.sort()).toEqual(names.map((each) => each || "(unnamed)").sort());
});

test("the page replaces only another page", async () => {
  const file = await saveTorch(path.join(scratch(), "model.pt"), { w: counting([2]) });
  const before = fs.readFileSync(file);
  expect(attempt("inspect", file, "--html", file)).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("not an HTML page"),
  });
  expect(fs.readFileSync(file)).toEqual(before);
  fs.writeFileSync(`${file}.html`, "old");
  restitch("inspect", file, "--html", `${file}.html`);
  expect(fs.readFileSync(`${file}.html`, "utf8")).toMatch(/^<!doctype html>/);
});
