// Sound checkpoints of less usual kinds are read, or refused by name. None is called damaged.
import fs from "node:fs";
import path from "node:path";
import { gzipSync } from "node:zlib";
import { expect, test } from "vitest";
import { lookup } from "../../src/encodings/pickle/values.ts";
import { readTarMembers } from "../../src/encodings/tar.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { convert, open, verify } from "../../src/index.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { piecesIn } from "../../src/tensor/tensor.ts";
import { bytesOf, refusal } from "../support/checkpoints.ts";
import { describeTensors, expectTensors, FIXTURES, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";

const at = (...names) => path.join(FIXTURES, "variants", ...names);
const ARCHIVE = fs.readFileSync(at("nemo-1/model.nemo"));

function folderWith(files) {
  const folder = scratch();
  for (const [name, content] of files) {
    fs.mkdirSync(path.dirname(path.join(folder, name)), { recursive: true });
    fs.writeFileSync(path.join(folder, name), content);
  }
  return folder;
}

async function expectExports(name, source) {
  const output = path.join(scratch(), "out");
  await convert(source, output, { to: "hf", config: at(name, "config.json"), sync: false });
  expectTensors(await describeTensors(output), readJson(at(name, "expected-hf.json")).tensors);
  expect((await verify(source)).findings).toEqual([]);
}

test.each([
  ["float8", "checkpoint"],
  ["muon", "checkpoint"],
  ["nemo-1", "model.nemo"],
])("%s exports its weights, and is sound", (name, source) => expectExports(name, at(name, source)));

test("an unpacked NeMo 1 archive exports its weights", async () => {
  const members = [...(await readTarMembers(memoryBytes(ARCHIVE)))];
  const files = members.map(([name, { position, size }]) => [name, ARCHIVE.subarray(position, position + size)]);
  await expectExports("nemo-1", folderWith(files));
});

test.each([
  ["compressed", gzipSync(ARCHIVE), "unsupported", /Unpack it/],
  ["cut short", ARCHIVE.subarray(0, 20_000), "damaged", /truncated/],
  ["changed in a header", Buffer.from(ARCHIVE).fill(1, 520, 521), "damaged", /no tar header begins at byte 512/],
])("a NeMo archive that is %s is refused", async (_, content, code, message) => {
  const error = await refusal(open(path.join(folderWith([["model.nemo", content]]), "model.nemo")));
  expect(error).toMatchObject({ code, message: expect.stringMatching(message) });
});

test("Muon's momentum of a parameter in two partitions has each rank's own elements", async () => {
  const buffers = [0, 1].map(async (rank) => {
    const file = fs.readFileSync(
      at(`muon/checkpoint/global_step2/bf16_zero_pp_rank_${rank}_mp_rank_00_optim_states.pt`),
    );
    const state = lookup(
      await readTorchFile(memoryBytes(file)),
      "optimizer_state_dict",
      "base_optimizer_state",
      "state",
    );
    const { position, length } = piecesIn(lookup(state, 0, "momentum_buffer"))[0].source;
    return file.subarray(position, position + length);
  });
  const [first, second] = await Promise.all(buffers);
  const { tensors } = await open(at("muon/checkpoint"));
  const { data } = await tensors.get("optimizer.state.model.layers.1.mlp.down_proj.weight.momentum_buffer").read();
  // Its 192 elements are the last of rank 0's buffer and the first of rank 1's. Rank 0 owns 128 of them.
  const size = bytesOf(data).length / 192;
  const owned = [first.subarray(-192 * size, -64 * size), second.subarray(128 * size, 192 * size)];
  expect(bytesOf(data)).toEqual(Buffer.concat(owned));
});

test("low-bit optimizer state is left unchecked, and refused by name", async () => {
  const [source, output] = [at("low-bit/checkpoint"), path.join(scratch(), "out.pt")];
  expect(await verify(source)).toMatchObject({
    findings: [],
    unchecked: expect.arrayContaining([expect.stringMatching(/OptimState8bit/)]),
  });
  expect(await refusal(convert(source, output))).toMatchObject({
    code: "unsupported",
    reason: expect.stringMatching(/^torchao's low-bit/),
  });
  await convert(source, output, { weightsOnly: true, sync: false });
  expect((await open(output)).tensors.size).toBeGreaterThan(0);
});

const empty = (...names) => folderWith(names.map((name) => [name, ""]));

test.each([
  ["ByteCheckpoint", () => at("bytecheckpoint")],
  ["Composer", () => empty("ep0-ba2-rank0.pt", "ep0-ba2-rank1.pt")],
  ["Meta", () => empty("consolidated.00.pth", "consolidated.01.pth", "params.json")],
])("%s's format is refused by name", async (name, source) => {
  expect(await refusal(verify(source()))).toMatchObject({ code: "unsupported", reason: expect.stringContaining(name) });
});
