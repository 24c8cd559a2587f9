import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { contentOf, flipBit, refusal } from "../support/checkpoints.ts";
import { restitch } from "../support/cli.ts";
import { describeTensors, expectTensorsAmong, fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

/** A case as nodes would hold it: each has one rank's files, and a copy of those that belong to no rank. */
function spread(name, nodes = 4) {
  const root = scratch();
  return Array.from({ length: nodes }, (_, node) => {
    const folder = path.join(root, `node${node}`);
    const filter = (file) => Number(/(\d+)_\d+\.distcp$/.exec(file)?.[1] ?? node) % nodes === node;
    fs.cpSync(fixture(name).source, folder, { recursive: true, filter });
    return folder;
  });
}

const output = () => path.join(scratch(), "out.safetensors");

test.each(["paddle/splits", "dcp/mesh-2d-tiles", "run-dir/two-iterations"])(
  "%s converts from 4 folders",
  async (name) => {
    const file = output();
    await convert(spread(name), file, { sync: false });
    expectTensorsAmong(await describeTensors(file), fixture(name).tensors);
  },
);

test("the command line takes several sources", async () => {
  const file = output();
  restitch("convert", ...spread("paddle/splits", 2), file, "--no-sync");
  expect(await describeTensors(file)).toEqual(fixture("paddle/splits").tensors);
});

test("the index may be on any one node, and a folder may be given twice", async () => {
  const [first, second] = spread("paddle/splits", 2);
  fs.rmSync(path.join(first, "0.metadata"));
  const { data } = await (await open([first, second, `${second}/`])).tensor("rows").read();
  expect(data).toEqual((await (await open(fixture("paddle/splits").source)).tensor("rows").read()).data);
});

test.each(["paddle/splits", "dcp/mesh-2d-tiles"])("the ranks missing from %s are named", async (name) => {
  const nodes = spread(name);
  expect((await refusal(convert([nodes[0], nodes[2]], output()))).message).toMatch(/ranks 1, 3 are missing/);
  expect((await refusal(convert(nodes[0], output()))).message).toMatch(/ranks 1 to 3 are missing/);
});

test("one name with two contents is refused, at any depth", async () => {
  const nodes = spread("run-dir/two-iterations", 2);
  const index = Object.keys(contentOf(nodes[1])).find((name) => name.endsWith("/.metadata"));
  flipBit(path.join(nodes[1], index), 50);
  const { message } = await refusal(open(nodes));
  for (const node of nodes) expect(message).toContain(path.join(node, index));
});

test("no source is overwritten", async () => {
  const nodes = spread("paddle/splits", 2);
  const root = path.dirname(nodes[0]);
  const before = contentOf(root);
  for (const [destination, to] of [
    [nodes[1], "paddle"],
    [root, "paddle"],
    [path.join(nodes[1], "1_0.distcp"), "torch"],
  ]) {
    expect((await refusal(convert(nodes, destination, { to, overwrite: true }))).message).toMatch(/source/);
  }
  expect(contentOf(root)).toEqual(before);
});

test("each of several sources must be a folder", async () => {
  const [first, second] = spread("paddle/splits", 2);
  expect(await refusal(open([first, `${second}x`]))).toMatchObject({ code: "not-found", file: `${second}x` });
  expect((await refusal(open([first, `${second}/1_0.distcp`]))).message).toMatch(/it is a file/);
  expect((await refusal(open([]))).code).toBe("invalid");
});
