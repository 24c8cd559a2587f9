// Files that ask for more than the limits allow. Each is refused by name, under a cap on memory and processor time.
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { expect, test } from "vitest";
import { bytesOf, counting, saveSafetensors } from "../support/checkpoints.ts";
import { CLI } from "../support/cli.ts";
import { fixture } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { plainZip } from "../support/zip.ts";

const [HEAP_MB, RESIDENT_MB, PROCESSOR_SECONDS] = [256, 512, 20];
const REPORT_PEAK = 'data:text/javascript,process.on("exit", () => console.log(process.resourceUsage().maxRSS))';

const latin1 = (text) => Buffer.from(text, "latin1");
const word = (value) => bytesOf(Uint32Array.of(value)).toString("latin1");
const long = (value) => bytesOf(BigUint64Array.of(BigInt(value))).toString("latin1");
const text = (value) => `X${word(value.length)}${value}`;
const integer = (value) => `\x8a\x08${long(value)}`;
const tuple = (values) => `(${values.map(integer).join("")}t`;

/** Each of these gives a function that makes the input in a folder, and returns the arguments that read it. */
const file = (name, content, size) => (folder) => {
  fs.writeFileSync(path.join(folder, name), content, "latin1");
  if (size) fs.truncateSync(path.join(folder, name), size);
  return [/\.(pt|safetensors|pdparams)$/.test(name) ? name : "."];
};
const safetensors = (header) => file("a.safetensors", `${long(header.length)}${header}\0`);
const declared = (shape) => safetensors(JSON.stringify({ w: { dtype: "U8", shape, data_offsets: [0, 1] } }));
const archive = (pickle, options) => {
  const members = { "a/data.pkl": latin1(`\x80\x04${pickle}.`), "a/data/0": Buffer.alloc(4) };
  return plainZip(new Map(Object.entries(members)), options);
};
const torch = (pickle, options) => (folder) => file("a.pt", archive(pickle, options))(folder);
const STORAGE = `(${text("storage")}ctorch\nFloatStorage\n${text("0")}${text("cpu")}K\x01tQ`;
const tensor = (shape, strides) =>
  `ctorch._utils\n_rebuild_tensor_v2\n(${STORAGE}K\0${tuple(shape)}${tuple(strides)}\x89}tR`;
const rules = (content) => async (folder) => {
  file("rules.yaml", content)(folder);
  return [await saveSafetensors(path.join(folder, "a.safetensors"), { w: counting([1]) }), "--rules=rules.yaml"];
};
const withHugeDirectory = (folder) => {
  const end = `PK\x05\x06${word(0)}${word(0x10001)}${word(2 ** 30)}${word(0)}\0\0`;
  file("a.pt", "PK\x03\x04", 2 ** 30)(folder);
  fs.appendFileSync(path.join(folder, "a.pt"), end, "latin1");
  return ["a.pt"];
};
const aliases = Array.from({ length: 30 }, (_, at) => `a${at + 1}: &a${at + 1} [*a${at}, *a${at}]`);
const DOUBLING_YAML = ["a0: &a0 x", ...aliases].join("\n");
const nemo = (content) => (folder) => {
  fs.cpSync(fixture("megatron/nemo2-llama").source, folder, { recursive: true });
  return file("context/model.yaml", content)(folder);
};

test.each([
  ["a header of 1 GiB", file("a.safetensors", `${long(2 ** 30)}{`, 2 ** 31), /header claims 1073741824 bytes/],
  ["a header nested a million deep", safetensors(`{"a":${"[".repeat(1e6)}${"]".repeat(1e6)}}`), /nested over 1000/],
  ["a header of 10 million lists", safetensors(`{"a":[${"[],".repeat(1e7)}1]}`), /does not fit/],
  ["a shape of 65 axes", declared(Array(65).fill(1)), /65 axes/],
  ["a shape of 2^120 elements", declared([2 ** 40, 2 ** 40, 2 ** 40]), /"w"/],
  ["a DCP index of 3 GiB", file(".metadata", "\x80\x04", 3 * 2 ** 30), /index is over/],
  ["an index in JSON of 1 GiB", file("model.safetensors.index.json", "{", 2 ** 30), /too large for a text file/],
  ["a tracker of 1 GiB", file("latest_checkpointed_iteration.txt", "1", 2 ** 30), /too large for a text file/],
  ["a zip directory of 1 GiB", withHugeDirectory, /claims a directory/],
  ["a pickle that deflates 1,000 times", torch("N0".repeat(2 ** 24), { deflate: true }), /data.pkl is over/],
  ["a string that claims 2^60 bytes", torch(`\x8d${long(2 ** 60)}`), /truncated|ends/],
  ["an integer of 1 MiB", torch(`\x8b${word(2 ** 20)}${"\x7f".repeat(2 ** 20)}`), /integer .* is over/],
  ["lists nested a million deep", torch(`${"]".repeat(1e6)}${"a".repeat(1e6 - 1)}`), /nested over/],
  ["a tuple doubled 100 times by DUP", torch(`N${"2\x86".repeat(100)}`), /expand to over/],
  ["a tuple doubled 100 times by the memo", torch(`N${"q\0h\0\x86".repeat(100)}`), /expand to over/],
  ["a key doubled 100 times", torch(`}N${"2\x86".repeat(100)}Ns`), /expand to over/],
  ["20 million dicts", torch(`](${"}".repeat(2e7)}e`), /does not fit/],
  ["a tensor 300 dicts down", torch(`${`}${text("a")}`.repeat(300)}${tensor([1], [1])}${"s".repeat(300)}`), /over 200/],
  ["one tensor under a million names", torch(`${tensor([1], [1])}${"2\x86".repeat(20)}`), /repeat over|expand to/],
  ["4 bytes expanded to 4 TiB", torch(tensor([2 ** 40], [0])), /repeats .* to over/],
  ["a tensor beyond its storage", torch(tensor([2 ** 40], [1])), /storage/],
  ["rules that double 30 times", rules(DOUBLING_YAML), /alias count/],
  ["rules nested 100,000 deep", rules("[".repeat(1e5) + "]".repeat(1e5)), /rules.yaml/],
  ["rules of 5 million lists", rules(`[${"[],".repeat(5e6)}]`), /does not fit/],
  ["a NeMo config that doubles 30 times", nemo(DOUBLING_YAML), /alias count/],
])("%s", async (_, make, reason) => {
  const folder = scratch();
  const node = [process.execPath, `--max-old-space-size=${HEAP_MB}`, "--import", REPORT_PEAK];
  const command = [...node, CLI, "convert", ...(await make(folder)), path.join(scratch(), "out.pt")];
  const script = `ulimit -c 0 && ulimit -t ${PROCESSOR_SECONDS} && exec "$@"`;
  const { status, stdout, stderr } = spawnSync("sh", ["-c", script, "sh", ...command], {
    cwd: folder,
    encoding: "utf8",
  });
  expect(stderr).toMatch(reason);
  expect(stderr).not.toContain("may be a bug");
  expect(status).toBe(2);
  expect(Number.parseInt(stdout, 10) / 1024).toBeLessThan(RESIDENT_MB);
});
