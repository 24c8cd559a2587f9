// One trial: damage a file of a fixture, run the jobs on it, and see that each succeeds or fails with our own error.
import fs from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { RestitchError } from "../../src/errors.ts";
import { openSnapshot } from "../../src/formats/open.ts";
import { TARGETS } from "../../src/formats/registry.ts";
import { convert, diff, open, verify } from "../../src/index.ts";
import { inspect } from "../../src/operations/inspect.ts";
import { repr } from "../../src/state/repr.ts";
import { locate } from "../../src/storage/locate.ts";
import { seeded } from "../support/random.ts";
import { mutate } from "./mutate.ts";
import { mutateOcdbt } from "./ocdbt.ts";

const FIXTURES = fileURLToPath(new URL("../fixtures", import.meta.url));
/** A changed stride can make a sound tensor of gigabytes, and reading that is slow for a good reason. */
const MOST_BYTES_READ = 2 ** 24;

/** Checkpoints that have no expected.json. */
const VARIANTS = ["nemo-1/model.nemo", "float8/checkpoint", "low-bit/checkpoint", "muon/checkpoint"];
const INDEX =
  /(metadata|common\.pt|\/config\.json|\.index\.json|metadata\.pkl|_METADATA|\.ocdbt|\/checkpoint)$|model_states|\/d\//;

const filesUnder = (folder) =>
  fs
    .readdirSync(folder, { recursive: true, encoding: "utf8" })
    .filter((name) => fs.statSync(path.join(folder, name)).isFile())
    .sort();

const prototypes = () =>
  String([Object, Array, Map, Function].map(({ prototype }) => Reflect.ownKeys(prototype).length));

async function runJobs(source, original, output, random) {
  const outcomes = [];
  const attempt = async (job) => {
    try {
      const result = await job();
      outcomes.push(result?.ok === false ? "refused" : "accepted");
      return result;
    } catch (error) {
      if (!(error instanceof RestitchError)) throw error;
      outcomes.push("refused");
    }
  };
  const checkpoint = await attempt(() => open(source));
  const tensors = [...(checkpoint?.tensors.values() ?? [])];
  const isSmall = tensors.reduce((sum, { byteLength }) => sum + byteLength, 0) < MOST_BYTES_READ;
  if (isSmall && random.chance(0.4)) await attempt(() => verify(source, { values: true, threads: 1 }));
  if (!checkpoint) return "refused";
  await attempt(async () => checkpoint.objects);
  await attempt(async () => {
    const snapshot = await openSnapshot(await locate(source), { raw: random.chance(0.2) });
    for (const { value } of (await inspect(snapshot, [], {})).objects) repr(value);
  });
  const to = random.pick(Object.keys(TARGETS));
  if (isSmall) await attempt(() => checkpoint.readAll());
  const outcome = outcomes.includes("refused") ? "refused" : "accepted";
  if (isSmall) await attempt(() => convert(source, output, { to, dryRun: true, threads: 1 }));
  if (isSmall && random.chance(0.3)) await attempt(() => diff(source, original, { threads: 1 }));
  return outcome;
}

/** The path of every checkpoint among the fixtures. */
function checkpoints() {
  const listed = filesUnder(FIXTURES)
    .filter((name) => path.basename(name) === "expected.json")
    .map((name) => path.join(name, "..", JSON.parse(fs.readFileSync(path.join(FIXTURES, name), "utf8")).path));
  return [...listed, ...VARIANTS.map((name) => `variants/${name}`)];
}

/** Gives the function that runs the trial of a seed, on copies that it makes in `folder` of the fixtures that match. */
export function trialsIn(folder, only = /./) {
  const cases = checkpoints().filter((name) => only.test(name));
  const clean = prototypes();
  return async (seed) => {
    const random = seeded(seed);
    const name = random.pick(cases);
    const source = path.join(folder, name);
    const [from, copy] = [FIXTURES, folder].map((root) => path.join(root, ...name.split("/").slice(0, 2)));
    if (!fs.existsSync(copy)) fs.cpSync(from, copy, { recursive: true });
    const files = fs.statSync(source).isFile() ? [source] : filesUnder(source).map((it) => path.join(source, it));
    // Each process's own OCDBT is not read, but for its chunks.
    const isIndex = (file) => INDEX.test(file) && !file.includes("ocdbt.process_");
    const file = random.pick([...files, ...files.filter(isIndex).flatMap((it) => [it, it, it])]);
    const sound = fs.readFileSync(file);
    const inOcdbt = isIndex(file) && random.chance(0.9) ? mutateOcdbt(file, sound, random) : undefined;
    const changes = inOcdbt ?? new Map([[file, await mutate(file, sound, random)]]);
    try {
      for (const [changed, bytes] of changes) fs.writeFileSync(changed, bytes);
      const outcome = await runJobs(source, path.join(FIXTURES, name), path.join(folder, "output"), random);
      if (prototypes() !== clean) throw new Error("a prototype was changed");
      return outcome;
    } catch (error) {
      error.message = `seed ${seed}, ${path.relative(folder, file)}: ${error.message}`;
      throw error;
    } finally {
      for (const changed of changes.keys()) fs.copyFileSync(path.join(from, path.relative(copy, changed)), changed);
    }
  };
}
