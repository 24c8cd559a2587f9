// Holds a set of weights to the modules of a model.
import { getOrInsert } from "../../collections.ts";
import type { JsonObject } from "../../storage/json.ts";
import type { Shape } from "../../tensor/box.ts";
import { textConfigOf } from "../model-files.ts";
import {
  type Built,
  fieldOf,
  fitsShape,
  kindsOf,
  memberOf,
  patternTest,
  sizeIn,
  type TransformersModel,
} from "./structure.ts";
import type { Member, Size } from "./table.ts";
import { tiesAmong } from "./ties.ts";

export type Fault =
  /** A weight that transformers would make up, one that it would ignore, or one in a layer beyond the config's last. */
  | { readonly kind: "missing" | "stray" | "beyond"; readonly name: string }
  | {
      readonly kind: "shape";
      readonly name: string;
      readonly shape: Shape;
      readonly sizes: readonly Size[];
      readonly wanted: readonly (number | undefined)[];
    };

/** Buffers that older versions of transformers saved, and that models now compute. */
const OLD_BUFFER = /\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_bias|bias|causal_mask)$/;

/** The weights' names, key by key. */
interface Node {
  readonly name: string;
  readonly children: Map<string, Node>;
}

const nodeAt = (parent: Node | undefined, key: string): Node => ({
  name: parent?.name ? `${parent.name}.${key}` : key,
  children: new Map(),
});

function leavesOf(node: Node): string[] {
  return node.children.size === 0 ? [node.name] : [...node.children.values()].flatMap(leavesOf);
}

/** Layers for multi-token prediction are numbered on from the last, and only servers load them. */
export function predictingLayers(config: JsonObject): number {
  const text = textConfigOf(config);
  return Number(text.num_nextn_predict_layers ?? text.num_mtp_layers ?? text.mtp_num_hidden_layers ?? 0);
}

/** `shapes` is by the names in memory. A shape that is left out is not checked. */
export function faultsOf(model: TransformersModel, shapes: ReadonlyMap<string, Shape | undefined>): Fault[] {
  const root = nodeAt(undefined, "");
  for (const name of shapes.keys()) {
    name.split(".").reduce((node, key) => getOrInsert(node.children, key, () => nodeAt(node, key)), root);
  }
  const tied = new Set(tiesAmong(model, [...shapes.keys()]).flatMap(({ names }) => names));
  const [mayLack, ignores] = [patternTest(model, "mayLack", "tiedPatterns"), patternTest(model, "ignores")];
  const unused = (node: Node, kind: "stray" | "beyond"): Fault[] =>
    leavesOf(node).flatMap((name) => (ignores(name) || OLD_BUFFER.test(name) ? [] : [{ kind, name }]));

  function checkModule(built: Built, node: Node): Fault[] {
    const { module, config } = built;
    const count = sizeIn(config, module.count);
    const faults = [...node.children].flatMap(([key, child]) => {
      const member = memberOf(built, key);
      if (!member) return module.open ? [] : unused(child, "stray");
      if (count === undefined || Number(key) < count) return checkMember(member, config, child);
      return Number(key) < count + predictingLayers(model.config) ? [] : unused(child, "beyond");
    });
    const chosen = (module.choices ?? []).filter((keys) => !keys.some((key) => node.children.has(key)));
    const keys = count === undefined ? Object.keys(module.members) : layerKeys(count, node);
    for (const key of keys.filter((it) => it !== "#" && !node.children.has(it))) {
      const member = memberOf(built, key);
      const isNeeded = member && !member.optional && (!member.when || fieldOf(config, member.when) === true);
      if (isNeeded) faults.push(...lacking(member, config, nodeAt(node, key)));
    }
    for (const keys of chosen) faults.push({ kind: "missing", name: nodeAt(node, `{${keys.join(",")}}`).name });
    return faults;
  }

  function lacking(member: Member, config: JsonObject, node: Node): Fault[] {
    const [usual] = kindsOf(model.table, member, config);
    if (usual) return checkModule(usual, node);
    return tied.has(node.name) || mayLack(node.name) ? [] : [{ kind: "missing", name: node.name }];
  }

  function checkMember(member: Member, config: JsonObject, node: Node): Fault[] {
    const { name } = node;
    const kinds = kindsOf(model.table, member, config);
    if (kinds.length === 0) {
      const [shape, sizes] = [shapes.get(name), member.shape];
      if (!sizes) return [];
      if (!shapes.has(name)) return [...unused(node, "stray"), ...lacking(member, config, node)];
      const wanted = sizes.map((size) => sizeIn(config, size));
      return !shape || fitsShape(wanted, shape) ? [] : [{ kind: "shape", name, shape, sizes, wanted }];
    }
    const strays = (faults: Fault[]): number => faults.filter(({ kind }) => kind === "stray").length;
    const [best] = kinds
      .map((kind) => checkModule(kind, node))
      .sort((a, b) => strays(a) - strays(b) || a.length - b.length);
    return member.open && strays(best) > 0 ? [] : best;
  }

  return checkModule(model, root);
}

/** A config may claim any number of layers, and a thousand missing ones say as much as all would. */
function layerKeys(count: number, list: Node): string[] {
  return Array.from({ length: Math.min(count, list.children.size + 1000) }, (_, index) => String(index));
}
