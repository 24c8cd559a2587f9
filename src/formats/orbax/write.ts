// One tree of uncompressed zarr 2 arrays in plain folders, which Orbax restores onto any mesh.
import { entriesOf, itemsOf, PyFloat, type PyValue } from "../../encodings/pickle/values.ts";
import { copiedFile, type OutputFile, textFile } from "../../engine/plan.ts";
import { RestitchError } from "../../errors.ts";
import { option } from "../../option-names.ts";
import { type Entry, isTensorEntry, nameOf, type Path, stepName } from "../../state/entry.ts";
import { repr } from "../../state/repr.ts";
import { assertNotForeign } from "../../state/tensors-only.ts";
import { nest } from "../../state/tree.ts";
import { zeros } from "../../storage/zeros.ts";
import { concat, narrow } from "../../tensor/compose.ts";
import type { DType } from "../../tensor/dtype.ts";
import { Tensor } from "../../tensor/tensor.ts";
import type { Writer } from "../writer.ts";
import { COMMIT_FILE, isBookkeeping, STRINGS_FILE, TREE_FILE, ZARR2_HEADER } from "./files.ts";
import { KEY_TYPE } from "./tree.ts";
import { zarr2Header } from "./zarr-header.ts";

/** A device reads whole chunks to get its shard. */
const CHUNK_BYTES = 32 * 2 ** 20;
const NOT_IN_JAX: readonly DType[] = ["complex32", "float4_e2m1fn_x2"];

interface Leaf {
  readonly path: Path;
  readonly value: PyValue;
}

export const writeOrbax: Writer = async ({ entries, format, origin, sideFiles }, { report }) => {
  const kept = report.keep(entries, (entry) => {
    assertNotForeign(entry, origin);
    return !isStorable(entry.value) && "Orbax holds only arrays, numbers and strings";
  });
  if (!kept.some(isTensorEntry)) throw new RestitchError("invalid", "there are no tensors to write", { file: origin });
  const isNested = format === "orbax" && kept.every(({ path }) => path.length > 0);
  const tree = nest(kept.map((entry) => ({ ...entry, path: isNested ? entry.path : splitAtDots(entry) })));

  const files: OutputFile[] = [];
  const [listed, strings] = [new Map<string, object>(), new Map<string, string>()];
  const names = new Set(sideFiles.keys());
  for (const { path, value } of leavesOf(tree, [])) {
    const [name, type] = [nameOf(path), valueType(value)];
    const isEmpty = /^[A-Z]/.test(type);
    if (!isEmpty) claimName(name, names);
    if (typeof value === "string") strings.set(name, value);
    else if (!isEmpty) files.push(...(value instanceof Tensor ? arrayFiles(name, value) : scalarFiles(name, value)));
    const keys = path.map((step) => ({
      key: stepName(step),
      key_type: typeof step === "number" ? KEY_TYPE.index : KEY_TYPE.name,
    }));
    const label = `(${keys.map(({ key }) => repr(key)).join(", ")}${keys.length === 1 ? "," : ""})`;
    listed.set(label, { key_metadata: keys, value_metadata: { value_type: type, skip_deserialize: isEmpty } });
  }
  const metadata = {
    tree_metadata: Object.fromEntries(listed),
    use_ocdbt: false,
    use_zarr3: false,
    store_array_data_equal_to_fill_value: true,
  };
  for (const [name, bytes] of sideFiles) {
    if (isBookkeeping(name)) report.omitFile(name, "Orbax has its own use for that name");
    else files.push(copiedFile(name, bytes));
  }
  if (strings.size > 0) files.push(textFile(STRINGS_FILE, JSON.stringify(Object.fromEntries(strings))));
  files.push(textFile(COMMIT_FILE, "Written by restitch.\n"), textFile(TREE_FILE, JSON.stringify(metadata)));
  return { kind: "folder", files };
};

/** torch's `a.b.weight` is JAX's `{"a": {"b": {"weight": ...}}}`. */
function splitAtDots({ path }: Entry): Path {
  if (path.length === 0) return ["value"];
  return path.flatMap((step): Path => (typeof step === "number" ? [step] : stepName(step).split(".")));
}

function childrenOf(value: PyValue): [string | number, PyValue][] | undefined {
  const named = entriesOf(value);
  if (named) return Array.from(named, ([key, child]) => [typeof key === "string" ? key : repr(key), child]);
  return itemsOf(value)?.map((child, index) => [index, child]);
}

function isStorable(value: PyValue, ancestors: readonly PyValue[] = []): boolean {
  if (typeof value === "bigint") return BigInt.asIntN(64, value) === value;
  if (value === null || typeof value !== "object" || value instanceof Tensor || value instanceof PyFloat) return true;
  if (ancestors.includes(value)) return false;
  return childrenOf(value)?.every(([, child]) => isStorable(child, [...ancestors, value])) ?? false;
}

function leavesOf(value: PyValue, path: Path): Leaf[] {
  const children = childrenOf(value) ?? [];
  if (children.length === 0) return [{ path, value }];
  return children.flatMap(([step, child]) => leavesOf(child, [...path, step]));
}

/** Those of empty nodes, which have no stored value, are capitalized. */
function valueType(value: PyValue): string {
  if (value instanceof Tensor) return "np.ndarray";
  if (typeof value === "string") return "string";
  if (value === null) return "None";
  if (entriesOf(value)) return "Dict";
  return Array.isArray(value) ? "List" : itemsOf(value) ? "Tuple" : "scalar";
}

/** A leaf's name is that of its folder. */
function claimName(name: string, taken: Set<string>): void {
  const isFolderName = name.split("/").every((part) => !/^\.{0,2}$|[\\\0]/.test(part));
  if (!isFolderName || isBookkeeping(name) || taken.has(name)) {
    const hint = `Rename it with ${option("rules")}, or leave it out with ${option("exclude")}`;
    throw new RestitchError("invalid", "this name cannot have a folder of its own", { tensor: name, hint });
  }
  taken.add(name);
}

/** Each chunk is a band of rows, and the last is padded. */
function arrayFiles(name: string, tensor: Tensor): OutputFile[] {
  const { dtype, shape, byteLength } = tensor;
  if (NOT_IN_JAX.includes(dtype)) throw new RestitchError("unsupported", `Orbax has no ${dtype}`, { tensor: name });
  const [length = 1, ...rest] = shape;
  const rows = Math.max(1, Math.ceil(length / Math.max(1, Math.ceil(byteLength / CHUNK_BYTES))));
  const bands = Array.from({ length: byteLength === 0 ? 0 : Math.ceil(length / rows) }, (_, band) => {
    const count = Math.min(rows, length - band * rows);
    const part = count === length ? tensor : narrow(tensor, 0, band * rows, count);
    const padded = count === rows ? part : concat([part, zeros(dtype, [rows - count, ...rest])], 0);
    return { name: `${name}/${[band, ...rest.map(() => 0)].join(".")}`, segments: [{ name, tensor: padded }] };
  });
  const chunks = shape.map((size, axis) => (axis === 0 ? rows : Math.max(size, 1)));
  return [textFile(`${name}/${ZARR2_HEADER}`, JSON.stringify(zarr2Header(dtype, shape, chunks))), ...bands];
}

function scalarFiles(name: string, value: PyValue): OutputFile[] {
  const [dtype, { buffer }] = scalarOf(value);
  return [
    textFile(`${name}/${ZARR2_HEADER}`, JSON.stringify(zarr2Header(dtype, [], []))),
    { name: `${name}/0`, segments: [new Uint8Array(buffer)] },
  ];
}

function scalarOf(value: PyValue): [DType, ArrayBufferView] {
  if (typeof value === "boolean") return ["bool", Uint8Array.of(Number(value))];
  if (typeof value === "bigint" || Number.isInteger(value)) return ["int64", BigInt64Array.of(BigInt(value as number))];
  return ["float64", Float64Array.of(value instanceof PyFloat ? value.value : (value as number))];
}
