// The Python files of a model that has code of its own: those that an `auto_map` names, and all that they import.
import type { Report } from "../state/report.ts";
import { openSideFile, sideFileFolders } from "../state/side-files.ts";
import { readAll } from "../storage/bytes.ts";
import type { ByteSource } from "../tensor/source.ts";

const NAMES_CODE = /^((tokenizer|\w*processor)_)?config\.json$/;
const AUTO_MAP = /"auto_map"\s*:\s*(\{[^}]*\}|\[[^\]]*\])/g;
/** `module.Class`. A class in another repository is `org/name--module.Class`, and transformers fetches it. */
const OWN_CLASS = /"(\w+(?:\.\w+)*)\.\w+"/g;
const RELATIVE_IMPORT = /^[ \t]*from[ \t]+\.(?:(\w+(?:\.\w+)*)[ \t]+import|[ \t]+import[ \t]+(\([^)]*|.*))/gm;

/** Each file comes from `files`, or else from beside the one that names it: a web server lists none of them. */
export async function findModelCode(files: ReadonlyMap<string, ByteSource>, report: Report): Promise<typeof files> {
  const code = new Map<string, ByteSource>();
  const pending = [...files].filter(([name]) => NAMES_CODE.test(name));
  for (const [referrer, bytes] of pending) {
    const text = (await readAll(bytes)).toString();
    const isCode = referrer.endsWith(".py");
    const subfolder = referrer.slice(0, referrer.lastIndexOf("/") + 1);
    for (const module of isCode ? importsOf(text) : autoMapModules(text)) {
      const path = `${module.replaceAll(".", "/")}.py`;
      const name = subfolder + path;
      if (code.has(name)) continue;
      const found = files.get(name) ?? (await openBeside(bytes, path));
      if (found) {
        pending.push([name, found]);
        code.set(name, found);
      } else {
        // transformers has since taken in the code of many models whose configs still name it.
        report.warn(`${referrer} names ${name}, which was not found: trust_remote_code needs it`);
      }
    }
  }
  return code;
}

function autoMapModules(json: string): string[] {
  return [...json.matchAll(AUTO_MAP)].flatMap(([, map]) => Array.from(map.matchAll(OWN_CLASS), ([, module]) => module));
}

function importsOf(python: string): string[] {
  return [...python.matchAll(RELATIVE_IMPORT)].flatMap(
    ([, module, names]) => module ?? names.replace(/#.*|\sas\s+\w+/g, "").match(/\w+/g) ?? [],
  );
}

async function openBeside(neighbour: ByteSource, path: string): Promise<ByteSource | undefined> {
  const file = sideFileFolders.get(neighbour)?.child(path);
  const info = await file?.stat();
  return file && info?.kind === "file" ? openSideFile(file, info) : undefined;
}
