// The script of the page that `steps --html` writes. It runs in a browser.
import { groupBy } from "../../collections.ts";
import { formatFigure } from "../output.ts";
import type { Figure, SeriesData, SeriesTensor } from "../series-data.ts";
import { addTooltip, button, element, nameCell } from "./dom.ts";

const LABELS: Record<Figure, string> = {
  change: "Relative change",
  rms: "RMS",
  greatest: "Greatest value",
  secondMoment: "Second moment",
  nan: "NaNs",
};
const MAX_ALARMS = 8;
const MAX_TICKS = 12;

const data: SeriesData = JSON.parse(document.getElementById("data")?.textContent ?? "");
const steps = [...data.iterations.keys()];
const layerOf = ({ name }: SeriesTensor): string => /^.*?(^|\.)\d+(?=\.)/.exec(name)?.[0] ?? name;
const layers = groupBy(data.tensors, layerOf);
const named = (name?: string): SeriesTensor | undefined => data.tensors.find((tensor) => tensor.name === name);

let figure: Figure = "change";
let chosen = named(data.alarms[0]?.tensor) ?? data.tensors[0];

const toggles = element("div", "controls");
const heatMap = element("section", "card heat");
const curve = element("section", "card curve");

function choose(tensor = chosen, shown = figure): void {
  [chosen, figure] = [tensor, shown];
  const present = (Object.keys(LABELS) as Figure[]).filter((key) => data.tensors.some((it) => it[key].some(Boolean)));
  toggles.replaceChildren(
    ...present.map((key) =>
      Object.assign(
        button("toggle", () => choose(chosen, key), LABELS[key]),
        { ariaPressed: String(key === figure) },
      ),
    ),
  );
  drawHeatMap();
  drawCurve();
}

/** Tensors differ in scale, and a bias that began at zero always changes most. So each is held to its own median. */
function timesUsual(tensor: SeriesTensor): number[] {
  const values = tensor[figure].flatMap((value) => value || []).sort((a, b) => a - b);
  return tensor[figure].map((value) => (value ? value / values[(values.length - 1) >> 1] : 0));
}

/** A row for each layer, and in each cell its tensor that is furthest above the usual. */
function drawHeatMap(): void {
  const ratios = new Map(data.tensors.map((tensor) => [tensor, timesUsual(tensor)]));
  const ratioAt = (tensor: SeriesTensor, step: number): number => ratios.get(tensor)?.[step] ?? 0;
  const sizeAt = (tensor: SeriesTensor, step: number): number =>
    tensor.nan[step] ? Number.MAX_VALUE : ratioAt(tensor, step);
  const rows = Array.from(layers, ([layer, tensors]) => ({
    layer,
    tops: steps.map((at) => tensors.reduce((a, b) => (sizeAt(b, at) > sizeAt(a, at) ? b : a))),
  }));
  // At least a factor of ten, so that a calm run looks calm.
  const high = [...ratios.values()].flat().reduce((most, ratio) => Math.max(most, ratio), 10);
  const colour = (ratio: number): string => {
    const share = Math.log(Math.max(1, ratio)) / Math.log(high);
    return `oklch(${0.93 - 0.4 * share} ${0.04 + 0.18 * share} ${100 - 75 * share})`;
  };
  const scale = element("i", "scale");
  scale.style.background = `linear-gradient(to right, ${[1, Math.sqrt(high), high].map(colour)})`;
  const strips = rows.flatMap(({ layer, tops }) => {
    const strip = Object.assign(element("canvas"), { width: steps.length, height: 1 });
    const pen = strip.getContext("2d") as CanvasRenderingContext2D;
    for (const [step, tensor] of tops.entries()) {
      const value = ratioAt(tensor, step);
      pen.fillStyle = tensor.nan[step] ? "#7b2fbe" : value ? colour(value) : "transparent";
      pen.fillRect(step, 0, 1, 1);
    }
    const stepAt = ({ offsetX }: MouseEvent): number =>
      Math.min(steps.length - 1, Math.floor((Math.max(0, offsetX) / strip.clientWidth) * steps.length));
    addTooltip(strip, (event) => describe(tops[stepAt(event)], stepAt(event)));
    strip.onclick = (event) => choose(tops[stepAt(event)]);
    const label = nameCell(layer);
    label.classList.toggle("chosen", layer === layerOf(chosen));
    return [label, strip];
  });
  const legend = element("span", "legend", "1×", scale, `${Math.round(high)}× · NaN in purple`);
  heatMap.replaceChildren(
    element(
      "div",
      "bar",
      `${LABELS[figure]}, as a multiple of each tensor's median: the greatest in each layer`,
      legend,
    ),
    element("div", "plot", ...strips, element("span"), ticks()),
  );
}

function describe(tensor: SeriesTensor, step: number): string[] {
  const keys = (Object.keys(LABELS) as Figure[]).filter((key) => tensor[key][step] !== null);
  const figures = keys.map((key) => `${LABELS[key]}: ${formatFigure(tensor[key][step] as number)}`);
  return [tensor.name, `Iteration ${data.iterations[step]}`, ...figures];
}

function ticks(): HTMLElement {
  const stride = Math.ceil(steps.length / MAX_TICKS);
  return element("div", "ticks", ...steps.map((at) => element("span", "", at % stride ? "" : data.iterations[at])));
}

function drawCurve(): void {
  const siblings = layers.get(layerOf(chosen)) ?? [];
  const menu = element("select", "", ...siblings.map(({ name }) => element("option", "", name)));
  Object.assign(menu, { ariaLabel: "Tensor", selectedIndex: siblings.indexOf(chosen) });
  menu.onchange = () => choose(siblings[menu.selectedIndex]);

  const top = chosen[figure].reduce((most: number, value) => Math.max(most, value ?? 0), 0);
  const points = chosen[figure].flatMap((value, at) => (value === null ? [] : `${at + 0.5},${1 - value / (top || 1)}`));
  const shape = (tag: string, attributes: Record<string, string>): SVGElement => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const drawing = shape("svg", { viewBox: `0 0 ${steps.length} 1`, preserveAspectRatio: "none" });
  const dots = shape("path", { d: points.map((point) => `M${point}h0`).join("") });
  drawing.append(shape("polyline", { points: points.join(" ") }), dots);
  const area = element("div", "", drawing);
  addTooltip(area, ({ clientX }) => {
    const { left, width } = area.getBoundingClientRect();
    const step = Math.floor(((clientX - left) / width) * steps.length);
    return step in steps ? describe(chosen, step) : undefined;
  });
  const axis = element("div", "axis", element("span", "", formatFigure(top)), element("span", "", "0"));
  curve.replaceChildren(
    element("div", "bar", LABELS[figure], menu),
    element("div", "plot", axis, area, element("span"), ticks()),
  );
}

const facts = Object.entries({ steps: steps.length, tensors: data.tensors.length, alarms: data.alarms.length }).map(
  ([label, value]) => element("div", "", element("dt", "", label), element("dd", "", String(value))),
);
const alarms = data.alarms
  .slice(0, MAX_ALARMS)
  .map(({ iteration, tensor, reason }) =>
    button(
      "warning alarm",
      () => choose(named(tensor)),
      `Iteration ${iteration}, `,
      element("code", "", tensor),
      `: ${reason}`,
    ),
  );
document.title = `${data.origin} · restitch`;
document.body.append(
  element("header", "", element("h1", "", data.origin), element("dl", "", ...facts)),
  ...alarms,
  ...data.warnings.map((warning) => element("p", "warning", warning)),
);
if (chosen) {
  document.body.append(toggles, curve, heatMap);
  choose();
}
