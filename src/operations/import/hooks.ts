// What runs after an import's tensors are written.
import type { OutputFile, Plan } from "../../engine/plan.ts";
import { readBuffer } from "../../engine/read.ts";
import { RestitchError } from "../../errors.ts";
import { isPlainPath } from "../../storage/hub/api.ts";
import { downloadSources } from "../download.ts";
import type { ImportContext, ImportOptions } from "./options.ts";

export type Hook = NonNullable<ImportOptions["afterImport"]>;

/** `files` are the tokenizer's, as the writer would have copied them. */
export function tokenizerHook(files: Plan, { signal }: ImportOptions): Hook {
  return async ({ addFile }) => {
    await downloadSources(files, { signal });
    for (const { name, covers } of files)
      for (const { tensor } of covers.values()) addFile(name, new Uint8Array(await readBuffer(name, tensor)));
  };
}

/** The files that the hooks add to those of `plan`. Of two with one name, the later wins. */
export async function runHooks(
  hooks: readonly Hook[],
  context: Omit<ImportContext, "addFile">,
  plan: Plan,
): Promise<OutputFile[]> {
  const added = new Map<string, OutputFile>();
  const addFile: ImportContext["addFile"] = (name, content) => {
    if (!isPlainPath(name) || name.startsWith(".") || plan.some((file) => file.name === name)) {
      throw new RestitchError("invalid", `a hook cannot add ${JSON.stringify(name)}`, {
        file: context.path,
        hint: "Give a name inside the checkpoint that is not hidden, and that the conversion does not write",
      });
    }
    added.set(name, { name, segments: [typeof content === "string" ? Buffer.from(content) : content] });
  };
  for (const hook of hooks) await hook({ ...context, addFile });
  return [...added.values()];
}
