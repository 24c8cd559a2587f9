import { expect, test } from "vitest";
import { serveFolder } from "../hub/server.ts";
import { describeTensors, FIXTURES, fixture, fixtureNames } from "../support/fixtures.ts";

test("over HTTP, each fixture is read in full or refused, and those with an index are read", async () => {
  const { url } = await serveFolder(FIXTURES);
  const read = [];
  for (const name of fixtureNames()) {
    const { source } = fixture(name);
    // The Trainer's ZeRO state lies in a folder that only a listing shows, so the exported weights beside it are read.
    if (name.startsWith("deepspeed/trainer")) continue;
    const [local, remote] = [source, url + source.slice(FIXTURES.length)].map((it) => describeTensors(it));
    const [expected, found] = await Promise.allSettled([local, remote]);
    if (found.status === "rejected") expect(found.reason.name, name).toBe("RestitchError");
    else expect(found, name).toEqual(expected);
    if (found.status === "fulfilled") read.push(name);
  }
  const indexed = [...fixtureNames("hf/"), ...fixtureNames("dcp/fsdp2")];
  expect(read).toEqual(expect.arrayContaining(indexed));
});
