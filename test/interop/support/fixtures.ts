import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";

const FIXTURES = fileURLToPath(new URL("../../fixtures", import.meta.url));

/** A case such as "dcp/objects": its folder, the path that a user would pass, and its true tensors. */
export function fixture(name: string) {
  const folder = path.join(FIXTURES, name);
  const expected = JSON.parse(fs.readFileSync(path.join(folder, "expected.json"), "utf8"));
  return { folder, source: path.join(folder, expected.path), tensors: expected.tensors };
}

/** The names of a family's cases. */
export const casesOf = (family: string) =>
  fs.readdirSync(path.join(FIXTURES, family)).map((name) => `${family}/${name}`);
