import fs from "node:fs";
import { entriesOf } from "../../src/encodings/pickle/values.ts";
import { readTorchFile } from "../../src/formats/torch/read.ts";
import { memoryBytes } from "../../src/storage/bytes.ts";
import { saveTorch } from "./checkpoints.ts";

/** Loads a torch.save file, lets `edit` change its entries in place, and saves it again. */
export async function editTorchFile(file, edit) {
  const value = await readTorchFile(memoryBytes(fs.readFileSync(file)));
  edit(entriesOf(value));
  fs.rmSync(file);
  await saveTorch(file, value);
}
