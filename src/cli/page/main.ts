// The script of the page that `inspect --html` writes. It runs in a browser.
import { globMatcher } from "../../state/patterns.ts";
import { formatBytes, plural } from "../output.ts";
import type { ReportData, RoleKind } from "../report-data.ts";
import { Detail } from "./detail.ts";
import { button, element, nameCell } from "./dom.ts";
import { LongList } from "./long-list.ts";
import { SizeMap } from "./size-map.ts";
import { TensorTable } from "./tensor-table.ts";

const GROUP_LABELS: Record<RoleKind, string> = { weight: "Weights", optimizer: "Optimizer", other: "Other" };

const data: ReportData = JSON.parse(document.getElementById("data")?.textContent ?? "");
const hiddenGroups = new Set<RoleKind>();

const search = Object.assign(element("input"), {
  type: "search",
  ariaLabel: "Search",
  placeholder: "Search names and types, such as: layers.3. mlp   or   *.{q,k}_proj.weight",
  oninput: filter,
});
const tally = element("output", "tally");
const detail = new Detail(data);
const table = new TensorTable(data, (tensor) => detail.show(tensor));
const sizeMap = new SizeMap(
  (tensors) => {
    tally.value = `${plural(tensors.length, "tensor")} · ${sizeOf(tensors)}`;
    const shown = new Set(tensors);
    table.show(data.tensors.filter((tensor) => shown.has(tensor)));
  },
  (tensor) => table.select(tensor),
);
const objectsHeading = element("div", "bar");
const objects = new LongList<ReportData["objects"][number]>("objects", ({ name, text }) =>
  element("div", "row", nameCell(name), Object.assign(element("code", "", text), { title: text })),
);
const objectsCard = element("section", "card", objectsHeading, objects.root);

function sizeOf(tensors: ReportData["tensors"]): string {
  return formatBytes(tensors.reduce((sum, { bytes }) => sum + bytes, 0));
}

/** Each word must be the dtype, occur in the name, or match it as a pattern of the command line does. */
function matcher(query: string): (item: { name: string; dtype?: string }) => boolean {
  const words = query.toLowerCase().match(/\S+/g) ?? [];
  const globs = words.map((word) => (/[*?[{]/.test(word) ? globMatcher(word) : undefined));
  return ({ name, dtype }) => {
    const lower = name.toLowerCase();
    return words.every((word, index) => word === dtype || lower.includes(word) || globs[index]?.(lower));
  };
}

function filter(): void {
  const matches = matcher(search.value);
  sizeMap.show(data.tensors.filter((tensor) => !hiddenGroups.has(tensor.group) && matches(tensor)));
  const found = data.objects.filter(matches);
  objectsCard.style.display = found.length > 0 ? "" : "none";
  objectsHeading.textContent = plural(found.length, "object");
  objects.show(found);
}

function groupToggles(): HTMLElement[] {
  const groups = [...new Set(data.tensors.map(({ group }) => group))];
  if (groups.length < 2) return [];
  return groups.map((group) => {
    const size = element("span", "", sizeOf(data.tensors.filter((tensor) => tensor.group === group)));
    const flip = (): void => {
      if (!hiddenGroups.delete(group)) hiddenGroups.add(group);
      toggle.ariaPressed = String(!hiddenGroups.has(group));
      filter();
    };
    const toggle = Object.assign(button("toggle", flip, GROUP_LABELS[group], size), { ariaPressed: "true" });
    return toggle;
  });
}

const facts = data.facts.map(([label, value]) =>
  element("div", "", element("dt", "", label), element("dd", "", value)),
);
document.title = `${data.origin} · restitch`;
document.body.append(
  element("header", "", element("h1", "", data.origin), element("dl", "", ...facts)),
  ...data.warnings.map((warning) => element("p", "warning", warning)),
  element("div", "controls", search, ...groupToggles(), tally),
  sizeMap.root,
  element("main", "", table.root, detail.root),
  objectsCard,
);
filter();
