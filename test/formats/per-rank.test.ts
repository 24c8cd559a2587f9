import fs from "node:fs";
import path from "node:path";
import { describe, expect, test } from "vitest";
import { attributesOf, lookup, PyGlobal, PyObject } from "../../src/encodings/pickle/values.ts";
import { nameParameters, nameUnits } from "../../src/formats/fsdp/naming.ts";
import { convert, open } from "../../src/index.ts";
import { counting, parseSafetensors, refusal } from "../support/checkpoints.ts";
import { copyOfFixture, describeTensors, expectTensorsAmong, fixture, readJson } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { editTorchFile } from "../support/torch-files.ts";

const [FSDP1, FSDP2] = ["per-rank/fsdp1-ws3-flat-optimizer", "per-rank/fsdp2-ws4-tied"];

const fileOf = (folder, part, rank) =>
  path.join(
    folder,
    fs.readdirSync(folder).find((name) => name.startsWith(part) && name.endsWith(`_${rank}.pt`)),
  );
const messageOf = async (source) => (await refusal(open(source))).message;
/** The attributes of a pickled DTensor. */
const fieldsOf = (dtensor) => dtensor.args[3].items[1];

async function converted(source, options) {
  const output = path.join(scratch(), "out");
  return { output, ...(await convert(source, output, { sync: false, ...options })) };
}

describe("a folder of per-rank files", () => {
  test("in a run folder converts to hf with the config and tokenizer beside it", async () => {
    const run = scratch();
    const actor = path.join(run, "global_step_2/actor");
    fs.cpSync(fixture(FSDP2).source, actor, { recursive: true });
    fs.writeFileSync(path.join(run, "latest_checkpointed_iteration.txt"), "2");
    fs.writeFileSync(path.join(run, "global_step_2/data.pt"), "");
    fs.writeFileSync(path.join(actor, "huggingface/tokenizer.json"), "{}");
    const { output } = await converted(run, { to: "hf" });
    expect(fs.readdirSync(output)).toEqual(["config.json", "model.safetensors", "tokenizer.json"]);
    expect(readJson(path.join(output, "config.json")).model_type).toBe("llama");
    const { tensors } = parseSafetensors(path.join(output, "model.safetensors"));
    expect(Object.keys(tensors)).toHaveLength(20);
    expect(tensors["model.embed_tokens.weight"]).toMatchObject({ dtype: "F32", shape: [37, 16] });
  });

  test("has one optimizer state for a tie, and no single value for the ranks' random states", async () => {
    const { tensors, objects } = await open(fixture(FSDP2).source);
    const names = [...tensors.keys(), ...objects.keys()];
    expect(names.filter((name) => /lm_head|rng/.test(name))).toEqual(["model.lm_head.weight"]);
    expect(objects.get("optimizer.param_groups.0.params")).toHaveLength(20);
  });

  test("names the ranks that are missing, and finds them in another node's folder", async () => {
    const [folder, other] = [copyOfFixture(FSDP2), scratch()];
    for (const name of fs.readdirSync(folder))
      if (/rank_[13]/.test(name)) fs.renameSync(path.join(folder, name), path.join(other, name));
    expect(await messageOf(folder)).toMatch(/ranks 1, 3 of 4 are missing/);
    const { output } = await converted([folder, other], { to: "torch" });
    expectTensorsAmong(await describeTensors(output), fixture(FSDP2).tensors);
  });

  test("gives its weights when the optimizer's lengths fit no wrapping, and refuses the rest", async () => {
    const folder = copyOfFixture(FSDP1);
    await editTorchFile(fileOf(folder, "optim", 2), (saved) =>
      (lookup(saved, "state", 1) as Map<string, unknown>).set("exp_avg", counting([5])),
    );
    expect(await messageOf(folder)).toMatch(/cannot be matched.*weightsOnly/);
    expect((await converted(folder, { to: "hf" })).files.map(({ name }) => name)).toContain("model.safetensors");
  });

  test("refuses a rank's file in the place of another's", async () => {
    const folder = copyOfFixture(FSDP2);
    fs.copyFileSync(fileOf(folder, "model", 0), fileOf(folder, "model", 1));
    expect((await refusal(converted(folder, { to: "hf" }))).message).toMatch(/no stored piece covers/);
  });

  test("refuses a tensor that is also cut outside its mesh", async () => {
    // Only the MLPs of this case have the tensor-parallel dimension in their mesh.
    const folder = copyOfFixture("per-rank/fsdp2-tp-frozen");
    await editTorchFile(fileOf(folder, "model", 1), (saved) =>
      fieldsOf(saved.get("model.norm.weight")).set("_local_tensor", counting([4])),
    );
    expect(await messageOf(folder)).toMatch(/norm.weight": rank 1 and a lower one hold different values/);
  });

  test("refuses partial sums", async () => {
    const folder = copyOfFixture(FSDP2);
    const partial = new PyObject("new", new PyGlobal("torch.distributed.tensor.placement_types", "Partial"), []);
    await editTorchFile(fileOf(folder, "model", 0), (saved) =>
      attributesOf(fieldsOf(saved.get("model.norm.weight")).get("_spec")).set("placements", [partial]),
    );
    expect(await messageOf(folder)).toMatch(/norm.weight": its placement Partial/);
  });

  test("takes one copy of a plain buffer, and says so if the ranks' copies differ", async () => {
    const folder = copyOfFixture(FSDP1);
    for (const rank of [0, 1, 2]) {
      await editTorchFile(fileOf(folder, "model", rank), (saved) =>
        saved.set("mask", counting([4])).set("running_mean", counting([4], rank)),
      );
    }
    const { output, warnings } = await converted(folder, { to: "torch" });
    const tensors = await describeTensors(output);
    expectTensorsAmong(tensors, fixture(FSDP1).tensors);
    expect(tensors["model.running_mean"]).toEqual({ ...tensors["model.mask"], shape: [4] });
    expect(warnings).toEqual([expect.stringMatching(/different values.* of model.running_mean;/)]);
  });
});

describe("names for an optimizer's numbers", () => {
  const shapes = new Map(
    Object.entries({ embed: [5, 2], "layers.0.w": [2, 2], "layers.0.b": [2], "layers.1.w": [2, 2], "layers.1.b": [2] }),
  );
  const slots = (...groups) => groups.flatMap((own, group) => own.map((shape) => ({ group, shape })));
  const [EMBED, W, B] = [[5, 2], [2, 2], [2]];

  test("are found when each shape lies in one group", () => {
    expect(nameParameters(slots([B, B], [W, W]), shapes).flat()).toEqual([
      "layers.0.b",
      "layers.1.b",
      "layers.0.w",
      "layers.1.w",
    ]);
  });

  test.each([
    ["two groups share a shape", [[EMBED, W], [W]]],
    ["only some parameters of a shape are trained", [[EMBED, W]]],
    ["a group is not in the model's order", [[W, W, EMBED]]],
    ["a shape is not the model's", [[EMBED, W, B, W, [3]]]],
  ])("are refused when %s", (_, groups) => {
    expect(nameParameters(slots(...groups), shapes)).toBeUndefined();
  });

  test("skip the frozen units around LoRA weights", () => {
    const lora = new Map([...shapes, ["layers.1.lora_A.weight", [1, 2]], ["layers.1.lora_B.weight", [3, 1]]]);
    const units = nameUnits(slots([undefined, undefined, undefined, [2], [4]]), lora, 2);
    expect(units).toEqual([[], [], [], ["layers.1.lora_A.weight"], ["layers.1.lora_B.weight"]]);
  });

  test("follow whichever wrapping has the units' lengths", () => {
    expect(nameUnits(slots([[24]]), shapes, 4)).toEqual([[...shapes.keys()]]);
    expect(nameUnits(slots([[12], [8], [8]]), shapes, 4)[2]).toEqual(["layers.1.w", "layers.1.b"]);
    expect(nameUnits(slots([[12], [8], [12]]), shapes, 4)).toBeUndefined();
  });
});
