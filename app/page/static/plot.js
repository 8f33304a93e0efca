// Chooses what to plot, and asks for all its points in one request.

import { drawChart, isTooCoarse } from "./chart.js";
import { byId, html, onResize } from "./dom.js";
import { asLiteral, elements, flatNumbers, rounded, shapeOf, sizeOf } from "./numbers.js";
import { rangeText, readRange, setRange, startRange } from "./plot-range.js";
import { KeyNeeded, Outage, Problem, call } from "./service.js";

const POINTS = 241;
// Every point carries a copy of the whole input.
const MAX_INPUT_SIZE = 32;
const MAX_REPLY_NUMBERS = 1e6;
const LEAST_WIDTH = 240;
const USUAL_AXES = ["x", "t"];

let chart = null;
let choose = () => {};
// Labels: what the user picked to plot along, which element of the value, and what the range was set for.
let picked = null;
let pickedElement = null;
let rangeFor = null;

const redraw = () => byId("plot").replaceChildren(...(chart ? drawChart(chart, Math.max(byId("plot").clientWidth, LEAST_WIDTH)) : []));

/** `onChoose(name, text)` is called when a click on the plot moves an input. */
export function startPlot(onChange, onChoose) {
  choose = onChoose;
  startRange();
  onResize(byId("plot"), redraw);
  byId("plot-controls").addEventListener("input", ({ target }) => {
    if (target.id === "along") picked = target.value;
    if (target.id === "element") pickedElement = target.value;
    onChange();
  });
}

/** A range means nothing without its axis. */
export const savePlot = () => ({ along: rangeText().some(Boolean) ? rangeFor : picked, range: rangeText(), element: pickedElement });

export function restorePlot({ along = null, range, element = null }) {
  picked = rangeFor = along;
  pickedElement = element;
  setRange(range);
}

/** `model` has the formula, its inputs' values, the names that may be varied or are ticked, and its value's shape. */
export async function updatePlot(model, signal) {
  let note = "";
  try {
    chart = await sample(model, signal);
    if (chart.curves.some((curve) => !curve.every(Number.isFinite))) note = "Gaps are where a value is NaN or infinite. ";
    if (isTooCoarse(chart)) note += `The function changes faster than ${POINTS} points can show: narrow the range. `;
    const { xs, point, xLabel } = chart;
    if (!(point.x >= xs[0] && point.x <= xs.at(-1))) note += `${xLabel} = ${rounded(point.x)} is outside the range. `;
    note += "Click the plot to move the point.";
  } catch (error) {
    if (!(error instanceof Problem) || error instanceof Outage || error instanceof KeyNeeded) throw error;
    [chart, note] = [null, `No plot: ${error.message}`];
  }
  byId("plot-note").textContent = note;
  redraw();
}

async function sample({ expr, values, varied, wrt, valueShape, nodes }, signal) {
  const inputs = [...values].filter(([name, value]) => varied.includes(name) && sizeOf(shapeOf(value)) <= MAX_INPUT_SIZE);
  // Until the user picks one, the likeliest axis comes first, whichever name was typed first.
  const rank = ([name, value]) => 4 * Array.isArray(value) + 2 * !wrt.includes(name) + !USUAL_AXES.includes(name);
  inputs.sort((a, b) => rank(a) - rank(b));
  const along = offer(byId("along"), inputs.flatMap(([name, value]) => elements(name, shapeOf(value))), picked);
  const hasParts = nodes.at(-1).dtypes[0].startsWith("complex");
  const element = offer(byId("element"), elements("value", valueShape).flatMap((x) => (hasParts ? partsOf(x) : x)), pickedElement);
  byId("element-choice").hidden = valueShape.length === 0 && !hasParts;
  if (!along) throw new Problem(`it needs a typed input of 1 to ${MAX_INPUT_SIZE} numbers.`);
  if (!element) throw new Problem("the value is empty.");

  if (rangeFor !== null && along.label !== rangeFor) setRange();
  rangeFor = along.label;
  const start = values.get(along.name);
  const inputSize = sizeOf(shapeOf(start));
  if (POINTS * sizeOf(valueShape) * (1 + inputSize) > MAX_REPLY_NUMBERS) {
    throw new Problem("the value is too large. Sum it, or pick one element of it in the formula.");
  }
  const here = flatNumbers(start)[along.position];
  const [from, to] = readRange(here);
  if (!(to - from > 1e-305 && Number.isFinite((to - from) * POINTS))) {
    throw new Problem("its range must be finite, and run from a smaller number to a larger.");
  }
  const xs = Array.from({ length: POINTS }, (_, i) => from + ((to - from) * i) / (POINTS - 1));
  const request = {
    expr,
    inputs: new Map([...values].filter(([name]) => name !== along.name).map(([name, x]) => [name, asLiteral(x)])),
    wrt: [along.name],
    // The last is the marked point.
    points: [...xs, here].map((x) => new Map([[along.name, asLiteral(replaced(start, along.index, x))]])),
  };
  const { value, gradients } = await call("POST", "v1/grad", request, { signal });
  const partOf = (answer) => (hasParts ? answer[element.field] : answer);
  const ys = partOf(value).map((row) => flatNumbers(row)[element.position]);
  // The rule for log(x) gives a number even where log(x) is none.
  const slopes = partOf(gradients[along.name]).map((row, i) =>
    Number.isNaN(ys[i]) ? NaN : flatNumbers(row)[element.position * inputSize + along.position],
  );
  const point = { x: here, y: ys.pop(), slope: slopes.pop() };
  const moveTo = (x) => {
    // Or the range would shift under the pointer.
    setRange([from, to].map((end) => rounded(end, 17)));
    choose(along.name, typed(replaced(start, along.index, x)));
  };
  return { xs, curves: [ys, slopes], point, xLabel: along.label, labels: [element.label, `∂/∂${along.label}`], moveTo };
}

/** A complex element is plotted by one of its parts, each of which is a `field` of the answer. */
const partsOf = (element) => [
  { ...element, label: `real(${element.label})`, field: "value" },
  { ...element, label: `imag(${element.label})`, field: "imag" },
];

/** Fills a menu, and chooses the wanted entry or else the first. */
function offer(menu, choices, wanted) {
  const chosen = choices.find(({ label }) => label === wanted) ?? choices[0];
  if (String(choices.map(({ label }) => label)) !== String([...menu.options].map(({ value }) => value))) {
    menu.replaceChildren(...choices.map(({ label }) => html("option", {}, label)));
  }
  menu.value = chosen?.label;
  return chosen;
}

const replaced = (value, [first, ...rest], x) =>
  first === undefined ? x : value.map((item, i) => (i === first ? replaced(item, rest, x) : item));

const typed = (value) => (Array.isArray(value) ? `[${value.map(typed).join(", ")}]` : String(value));
