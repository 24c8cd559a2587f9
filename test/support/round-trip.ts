import path from "node:path";
import { convert, open } from "../../src/index.ts";
import { describeTensors, expectObjects, expectTensors, fixture } from "./fixtures.ts";
import { scratch } from "./scratch.ts";

/** The formats that hold objects as well as tensors. */
export const STATE_TARGETS = [{ to: "torch" }, { to: "dcp", ranks: 2 }];

/** The output holds every tensor and object that the fixture's framework says it has. */
export async function expectConversionKeeps(name, options) {
  const { source, tensors, objects } = fixture(name);
  const output = path.join(scratch(), "out");
  await convert(source, output, { ...options, sync: false });
  expectTensors(await describeTensors(output), tensors);
  expectObjects((await open(output)).objects, objects);
}
