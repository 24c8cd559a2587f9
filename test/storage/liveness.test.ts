import { spawnSync } from "node:child_process";
import { hostname } from "node:os";
import { expect, test } from "vitest";
import { dropToken, isAlive, takeToken } from "../../src/storage/liveness.ts";

const [RECENT, LONG_AGO] = [Date.now(), 0];
const dead = spawnSync("true").pid;

/** Whether an owner counts as alive with a recent heartbeat, and without one. */
const verdicts = (token, pid = process.pid, host = hostname()) =>
  [RECENT, LONG_AGO].map((time) => isAlive({ host, pid, token, time }));

/** A token of this thread that is no longer held, with one of its parts changed. */
function tokenWith(part, value) {
  const token = takeToken();
  dropToken(token);
  return token.split("_").with(part, value).join("_");
}

test("a token of this thread is alive until it is dropped, whatever its heartbeat", () => {
  const token = takeToken();
  expect(verdicts(token)).toEqual([true, true]);
  dropToken(token);
  expect(verdicts(token)).toEqual([false, false]);
});

test("only a heartbeat tells of another thread, PID namespace or machine", () => {
  expect(verdicts(tokenWith(2, "999"))).toEqual([true, false]);
  expect(verdicts(tokenWith(0, "other"), dead)).toEqual([true, false]);
  expect(verdicts("opaque", dead, "another-machine")).toEqual([true, false]);
});

test.runIf(process.platform === "linux")("a process that has ended is dead, even if its PID is in use again", () => {
  expect(verdicts(tokenWith(1, "1"), dead, "renamed-since")).toEqual([false, false]);
  expect(verdicts(tokenWith(1, "99999999999"), process.ppid)).toEqual([false, false]);
  expect(verdicts(tokenWith(1, "99999999999"))).toEqual([false, false]);
});
