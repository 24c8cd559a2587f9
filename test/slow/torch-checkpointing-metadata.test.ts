import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { RestitchError } from "../../src/errors.ts";
import { flipBit } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, fixture } from "../support/fixtures.ts";

test("a flipped bit in metadata.pkl, which has no checksum, is refused or changes no value", async () => {
  const name = "torch-checkpointing/safetensors";
  const folder = copyOfFixture(name);
  const file = path.join(folder, "metadata.pkl");
  const hashesOf = (tensors) =>
    Object.values(tensors)
      .map(({ sha256 }) => sha256)
      .sort();
  for (let at = 0; at < fs.statSync(file).size; at++) {
    flipBit(file, at, at % 8);
    const found = await describeTensors(folder).catch((error) => error);
    if (found instanceof Error) expect(found, `byte ${at}`).toBeInstanceOf(RestitchError);
    else expect(hashesOf(found), `byte ${at}`).toEqual(hashesOf(fixture(name).tensors));
    flipBit(file, at, at % 8);
  }
});
