import fs from "node:fs";
import path from "node:path";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { convert, open } from "../../src/index.ts";
import { parseRules } from "../../src/rules/parse.ts";
import { scratch } from "../support/scratch.ts";
import { describeTensors, readTensors, sourceOf, writeTensors } from "./support.ts";

async function run(tensors, rules, options = {}) {
  const folder = scratch();
  const [source, target] = ["in", "out"].map((name) => path.join(folder, `${name}.safetensors`));
  await convert(writeTensors(source, tensors), target, { rules, sync: false, ...options });
  return readTensors(target);
}

const vector = (...values) => [[values.length], values];
// biome-ignore format: a table
const REVERSIBLE = {
  "rename with captures": [{ rename: "h.{n}.*", to: "layers.{n+1}.*" }, { "h.9.a.b": vector(1), other: vector(2) }, { "layers.10.a.b": vector(1), other: vector(2) }],
  "rename with a choice": [{ rename: "{q,k}_proj", to: "w{q,k}" }, { q_proj: vector(1), o_proj: vector(2) }, { wq: vector(1), o_proj: vector(2) }],
  copy: [{ copy: "a", to: "b" }, { a: vector(1) }, { a: vector(1), b: vector(1) }],
  "concat of unequal parts": [{ concat: ["a", "b"], to: "c", sizes: [2, 1] }, { b: vector(3), a: vector(1, 2) }, { c: vector(1, 2, 3) }],
  "concat by groups": [{ concat: ["q", "k"], to: "c", sizes: [2, 1], groups: 2 }, { q: vector(1, 2, 3, 4), k: vector(5, 6) }, { c: vector(1, 2, 5, 3, 4, 6) }],
  "split on the last axis": [{ split: "c", to: ["a", "b"], axis: -1 }, { c: [[2, 2], [1, 2, 3, 4]] }, { a: [[2, 1], [1, 3]], b: [[2, 1], [2, 4]] }],
  "split into numbered parts": [{ split: "c", to: "p{i}", count: 2 }, { c: vector(1, 2) }, { p0: vector(1), p1: vector(2) }],
  stack: [{ stack: "e.{i}", to: "e", axis: 1 }, { "e.1": vector(3, 4), "e.0": vector(1, 2) }, { e: [[2, 2], [1, 3, 2, 4]] }],
  transpose: [{ transpose: "a" }, { a: [[2, 3], [1, 2, 3, 4, 5, 6]] }, { a: [[3, 2], [1, 4, 2, 5, 3, 6]] }],
  "transpose of three axes": [{ transpose: "a", order: [2, 0, 1] }, { a: [[1, 2, 3], [1, 2, 3, 4, 5, 6]] }, { a: [[3, 1, 2], [1, 4, 2, 5, 3, 6]] }],
  reshape: [{ reshape: "a", to: "b", shape: [-1, 2], was: [4] }, { a: vector(1, 2, 3, 4) }, { b: [[2, 2], [1, 2, 3, 4]] }],
  pad: [{ pad: "a", multiple: 4, was: 3 }, { a: vector(1, 2, 3) }, { a: vector(1, 2, 3, 0) }],
  add: [{ add: "a", value: -1 }, { a: [[2, 2], [1, 2, 3, 4.5]] }, { a: [[2, 2], [0, 1, 2, 3.5]] }],
  cast: [{ cast: "a", dtype: "float64", was: "float32" }, { a: vector(0.5) }, undefined],
};

describe("verbs", () => {
  test.each(Object.entries(REVERSIBLE))("%s runs both ways", async (_, [rule, before, after]) => {
    const folder = scratch();
    const [source, there, back] = ["a", "b", "c"].map((name) => path.join(folder, `${name}.safetensors`));
    await convert(writeTensors(source, before), there, { rules: [rule], sync: false });
    if (after) expect(await readTensors(there)).toEqual(after);
    else expect((await open(there)).tensor("a").dtype).toBe("float64");
    await convert(there, back, { rules: [rule], reverse: true, sync: false });
    expect(await describeTensors(back)).toEqual(await describeTensors(source));
  });

  test.each([[[1024]], [[1024, 3]]])(
    "many rows of shape %j interleave, also under a transpose and a cast",
    async (shape) => {
      const width = shape[1] ?? 1;
      const part = (first) => [shape, Array.from({ length: 1024 * width }, (_, at) => first + (at % 251) / 2 ** first)];
      const tensors = { a: part(0), b: part(1) };
      const rules = [{ concat: ["a", "b"], to: "c", groups: 1024 }, { trim: "c", length: 2047 }, { transpose: "c" }];
      const expected = Array.from({ length: 2047 * width }, (_, at) => {
        const [column, row] = [Math.floor(at / 2047), at % 2047];
        return (row % 2 ? tensors.b : tensors.a)[1][Math.floor(row / 2) * width + column];
      });
      for (const dtype of [undefined, "float16"]) {
        const widened = [...rules, { cast: "c", dtype: "float32" }];
        expect((await run(tensors, widened, { dtype })).c[1]).toEqual(expected);
      }
    },
  );

  test("numbered parts join in numeric order", async () => {
    const parts = Object.fromEntries(Array.from({ length: 12 }, (_, at) => [`w${11 - at}`, vector(11 - at)]));
    expect(await run(parts, [{ concat: "w{i}", to: "all" }])).toEqual({ all: vector(...Array(12).keys()) });
  });

  test("what is dropped is reported, and what is trimmed is gone", async () => {
    const folder = scratch();
    const source = writeTensors(path.join(folder, "in.safetensors"), { a: vector(1, 2, 3), b: vector(4) });
    const target = path.join(folder, "out.safetensors");
    const { omitted } = await convert(source, target, { rules: [{ drop: "b" }, { trim: "a", length: 2 }] });
    expect(omitted).toEqual([{ name: "b", kind: "tensor", reason: "dropped by a rule" }]);
    expect(await readTensors(target)).toEqual({ a: vector(1, 2) });
  });

  test("interleaving agrees with a naive reference", async () => {
    const size = fc.integer({ min: 1, max: 3 });
    const cases = fc.record({ groups: size, rows: size, sizes: fc.array(size, { minLength: 2, maxLength: 3 }) });
    const property = fc.asyncProperty(cases, async ({ groups, rows, sizes }) => {
      const value = (part, row, column) => part * 1000 + row * 100 + column;
      const range = (length) => [...Array(length).keys()];
      const parts = sizes.map((each, part) => [
        `p${part}`,
        [[rows, each * groups], range(rows).flatMap((row) => range(each * groups).map((at) => value(part, row, at)))],
      ]);
      const expected = range(rows).flatMap((row) =>
        range(groups).flatMap((group) =>
          sizes.flatMap((each, part) => range(each).map((at) => value(part, row, group * each + at))),
        ),
      );
      const rules = [{ concat: "p{i}", to: "all", axis: 1, sizes, groups }];
      const joined = await run(Object.fromEntries(parts), rules);
      expect(joined.all[1]).toEqual(expected);
      expect(await run(joined, rules, { reverse: true })).toEqual(Object.fromEntries(parts));
    });
    await fc.assert(property, { seed: 1, numRuns: 12 });
  });

  // biome-ignore format: a table
  test.each([
    [{ rename: "nothing", to: "x" }, /rules\[0\]: no tensor matches "nothing"/],
    [{ rename: "a", to: "b" }, /"b": two tensors would have this name/],
    [{ concat: ["a", "missing"], to: "c" }, /"missing": it is missing, and c needs it/],
    [{ concat: ["a", "b"], to: "c", sizes: [1, 1] }, /3, 2 long, which is not in proportion 1:1/],
    [{ concat: ["a", "b"], to: "c", groups: 2 }, /do not divide into 2 groups/],
    [{ stack: "e{i}", to: "c" }, /"e1": it is missing/],
    [{ stack: "e{i}", to: "c", count: 1 }, /"e2": c has no room for it/],
    [{ split: "a", to: ["x", "y"] }, /"a": axis 0 of shape \[3\] does not divide/],
    [{ unstack: "a", to: ["x", "y"] }, /is not 2 long/],
    [{ pad: "a", length: 2 }, /no pad makes it 2/],
    [{ pad: "a", length: 8, was: 4 }, /expects 4/],
    [{ trim: "a", axis: 1, length: 1 }, /has no axis 1/],
    [{ reshape: "a", shape: [2, -1] }, /does not fit/],
  ])("%j is refused", async (rule, message) => {
    await expect(run({ a: [[3]], b: [[2]], e0: [[1]], e2: [[1]] }, [rule])).rejects.toThrow(message);
  });

  test.each([
    [{ drop: "a" }, /drop cannot run in reverse/],
    [{ trim: "a", length: 1, was: 2 }, /trim cannot run in reverse/],
    [{ concat: ["x", "y"], to: "a" }, /does not say how long the parts are. Add sizes/],
    [{ pad: "a", length: 2 }, /Add was/],
    [{ cast: "a", dtype: "float32", was: "float64" }, /float32 does not hold every float64/],
    [{ rename: "*.x", to: "a" }, /has no \* to fill/],
    [{ copy: "a", to: "b" }, /"b": it and "a" are to be one tensor, but they differ at \[0\]/],
  ])("%j does not reverse", async (rule, message) => {
    await expect(run({ a: [[2]], b: [[2]] }, [rule], { reverse: true })).rejects.toThrow(message);
  });
});

describe("optimizer state", () => {
  const source = sourceOf("dcp/fsdp2-llama-adamw");
  const [gate, up, fused] = ["gate_proj", "up_proj", "both"].map((name) => `model.layers.0.mlp.${name}.weight`);
  const rules = [{ concat: [gate, up], to: fused, sizes: [1, 1] }];

  test("moments, steps and groups follow their weights, there and back", async () => {
    const [there, back] = ["there", "back"].map((name) => path.join(scratch(), name));
    await convert(source, there, { to: "dcp", rules, sync: false });
    const [before, after] = await Promise.all([open(source), open(there)]);
    const values = async (from, name, state) => [
      ...(await from.tensor(`optimizer.state.${name}.${state}`).read()).data,
    ];
    expect(await values(after, fused, "exp_avg")).toEqual([
      ...(await values(before, gate, "exp_avg")),
      ...(await values(before, up, "exp_avg")),
    ]);
    expect(await values(after, fused, "step")).toEqual(await values(before, gate, "step"));
    const members = (from) => from.get("optimizer.param_groups").flatMap(({ params }) => params);
    expect(members(after)).toEqual(
      members(before).flatMap((name) => (name === up ? [] : name === gate ? fused : name)),
    );

    await convert(there, back, { to: "dcp", rules, reverse: true, sync: false });
    expect(await describeTensors(back)).toEqual(await describeTensors(source));
    expect(members(await open(back))).toEqual(members(before));
  });

  test("a pattern with the container in it gets a hint", async () => {
    const options = { to: "dcp", rules: [{ drop: "model.lm_head.weight" }] };
    await expect(convert(source, path.join(scratch(), "out"), options)).rejects.toThrow(/without the containers/);
  });

  const state = (name, step, moment = [[2]]) => ({
    [`optimizer.state.${name}.exp_avg`]: moment,
    [`optimizer.state.${name}.step`]: [[], [step]],
  });
  test("a constant is added to a weight and its master, and to no moment", async () => {
    const tensors = { a: vector(1, 2), "optimizer.state.a.param": vector(1, 2), ...state("a", 1, vector(5, 6)) };
    expect(await run(tensors, [{ add: "a", value: 1 }])).toEqual({
      ...tensors,
      a: vector(2, 3),
      "optimizer.state.a.param": vector(2, 3),
    });
  });

  test.each([
    ["different steps", { ...state("a", 1), ...state("b", 2) }, /are to be one tensor, but they differ/],
    ["a frozen part", state("a", 1), /"b": it lacks optimizer.state.\*.exp_avg/],
    ["state by index", { ...state("0", 1), ...state("1", 1) }, /names no weight/],
    ["state of another shape", { ...state("a", 1, [[3]]), ...state("b", 1, [[3]]) }, /has another shape/],
  ])("joining is refused with %s", async (_, optimizer, message) => {
    await expect(run({ a: [[2]], b: [[2]], ...optimizer }, [{ concat: ["a", "b"], to: "c" }])).rejects.toThrow(message);
  });
});

describe("open", () => {
  test("gives slices of what rules made", async () => {
    const source = writeTensors(path.join(scratch(), "in.safetensors"), { a: vector(1, 2), b: vector(3, 4) });
    const checkpoint = await open(source, { rules: [{ concat: ["a", "b"], to: "c" }] });
    expect([...(await checkpoint.tensor("c").slice([1, 3]).read()).data]).toEqual([2, 3]);
  });

  test("a renamed tensor is still guarded by its reader's checks", async () => {
    const rules = [{ rename: "*", to: "x.*" }];
    const checkpoint = await open(sourceOf("megatron/dist-dp2-fully-reshardable-shifted"), { rules });
    const moment = checkpoint.tensor("optimizer.state.x.embedding.word_embeddings.weight.exp_avg");
    await expect(moment.read()).rejects.toThrow(/master|shift/);
  });
});

describe("rule files", () => {
  test.each([
    ["- drop: a\n- rename: a\n", /f:2: rename needs to/],
    ["rules:\n  - split: a\n    to: [b, c]\n    axes: 1\n", /f:4: split takes no "axes". It takes split, to, axis/],
    ['{"rules": [\n{"pad": "a",\n"length": 1.5}]}', /f:3: length must be a whole number from 0, not 1.5/],
    ["- to: a\n", /f:1: this rule has no verb/],
    ["- drop: a\n  pad: b\n", /has both drop and pad/],
    ["version: 2\nrules: [{drop: a}]", /f:1: version must be 1/],
    ["- drop: a\n- drop: *.bias\n", /f:2: .*needs quotes/],
    ["- drop: a\n- drop: [\n", /f:[23]: /],
    ['- drop: a\n- {rename: a, to: "b.{n}"}\n', /f:2: "a" has no \{n\} to fill/],
    ["- {split: a, to: [b, c], sizes: [1, 1, 1]}", /number both 2 and 3/],
    ["- {stack: a, to: b}", /does not name several parts/],
    ["", /holds no rules/],
  ])("%j is refused", (text, message) => {
    expect(() => parseRules(text, "f")).toThrow(message);
  });

  test("a rule that fails as it runs gives its line", async () => {
    const file = path.join(scratch(), "rules.yaml");
    fs.writeFileSync(file, "- transpose: a\n\n- split: a\n  to: [b, c]\n");
    await expect(run({ a: [[3]] }, file)).rejects.toThrow(`${file}:3: "a": axis 0`);
  });

  test("the manual's examples are valid, and its first runs both ways", async () => {
    const manual = fs.readFileSync(new URL("../../docs/rules.md", import.meta.url), "utf8");
    const examples = Array.from(manual.matchAll(/```yaml\n(.*?)```/gs), ([, text]) => text);
    expect(examples.map((text) => parseRules(text, "manual").length)).toEqual([3, 4]);
    const folder = scratch();
    const [rules, there, back] = ["r.yaml", "a.safetensors", "b.safetensors"].map((name) => path.join(folder, name));
    fs.writeFileSync(rules, examples[0]);
    await convert(sourceOf("hf/llama-gqa"), there, { rules });
    await convert(there, back, { rules, reverse: true });
    expect(await describeTensors(back)).toEqual(await describeTensors(sourceOf("hf/llama-gqa")));
  });
});
