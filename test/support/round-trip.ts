import path from "node:path";
import { convert, open } from "../../src/index.ts";
import { describeTensors, expectObjects, expectTensors, fixture } from "./fixtures.ts";
import { scratch } from "./scratch.ts";

/** The formats that hold objects as well as tensors. */
export const STATE_TARGETS = [{ to: "torch" }, { to: "dcp", ranks: 2 }];

/** The output holds every tensor and object that the fixture's framework says it has. */
export async function expectConversionKeeps(name, options) {
  const { source, tensors, objects, embeddedTensors } = fixture(name);
  const [output, nested] = ["out", "out.pt"].map((file) => path.join(scratch(), file));
  const shared = { sync: false, allow: ["untransposed"] };
  await convert(source, output, { ...options, ...shared });
  // To DCP a tuple is one object, so the tensors in one have names again only in a torch file.
  const found = await describeTensors(output);
  const hasTuples = options.to === "dcp" && name.startsWith("torch-save/");
  const inTuples = options.to === "torch" && name.startsWith("dcp/") && embeddedTensors;
  if (hasTuples) await convert(output, nested, shared);
  expectTensors(hasTuples ? await describeTensors(nested) : found, {
    ...tensors,
    ...inTuples,
  });
  expectObjects((await open(output)).objects, objects);
}
