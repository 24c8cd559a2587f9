import { afterAll, expect, test } from "vitest";
import { pythonModule } from "./support/python.ts";

const probe = pythonModule("harness_probe.py");
afterAll(probe.close);

test("a call runs on every rank of one group", async () => {
  expect(await probe.call("sum_of_ranks", { offset: 10 }, { ranks: 3 })).toBe(33);
});

test("an exception on one rank fails the call", async () => {
  await expect(probe.call("fail_on", { rank: 1 }, { ranks: 2 })).rejects.toThrow("this rank gave up");
});

test("a crash fails the call", async () => {
  await expect(probe.call("crash")).rejects.toThrow("exited with 7");
});

test("a module that cannot be imported fails the call", async () => {
  await expect(pythonModule("absent.py").call("anything")).rejects.toThrow("No module named 'absent'");
});
