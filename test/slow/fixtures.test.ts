import { describe, test } from "vitest";
import { fixtureNames } from "../support/fixtures.ts";
import { expectConversionKeeps, STATE_TARGETS } from "../support/round-trip.ts";

// The optimizer state of a "shifted" fixture is refused, as test/fixtures.test.ts shows.
describe.each(fixtureNames().filter((name) => !name.endsWith("-shifted")))("%s", (name) => {
  test.each(STATE_TARGETS)("converts to $to", (options) => expectConversionKeeps(name, options));
});
