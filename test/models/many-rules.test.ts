import { expect, test } from "vitest";
import { compileRules, reversed } from "../../src/rules/compile.ts";
import { runRules } from "../../src/rules/run.ts";

test("a rule for each tensor looks at no other, forwards or backwards, and keeps the order", () => {
  let looks = 0;
  const names = Array.from({ length: 300 }, (_, index) => `w${index}`);
  const counted = (name) => ({
    fields: new Map(),
    get name() {
      looks++;
      return name;
    },
  });
  const rules = compileRules(names.toReversed().map((name) => ({ copy: name, to: `${name}.copy` })));
  const copied = runRules(rules, names.map(counted));
  expect(copied.map(({ name }) => name)).toEqual(names.flatMap((name) => [name, `${name}.copy`]));
  expect(runRules(reversed(rules), copied).map(({ name }) => name)).toEqual(names);
  expect(looks).toBeLessThan(30 * names.length);
});
