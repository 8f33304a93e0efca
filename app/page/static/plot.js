// Chooses what to plot, and asks for all its points in one request.

import { drawChart } from "./chart.js";
import { byId, html, onResize } from "./dom.js";
import { asLiteral, flatNumbers, indexAt, parseNumber, rounded, shapeOf, shapeText, sizeOf } from "./numbers.js";
import { Problem, call } from "./service.js";

const POINTS = 241;
// Every point carries a copy of the whole input.
const MAX_INPUT_SIZE = 32;
const MAX_LISTED_ELEMENTS = 200;
const MAX_REPLY_NUMBERS = 1e6;

let chart = null;
let choose = () => {};

const redraw = () => byId("plot").replaceChildren(...(chart ? [drawChart(chart, byId("plot").clientWidth)] : []));

/** `onChoose(name, text)` is called when a click on the plot moves an input. */
export function startPlot(onChange, onChoose) {
  choose = onChoose;
  onResize(byId("plot"), redraw);
  byId("plot-controls").addEventListener("input", (event) => {
    if (event.target.id === "along") setRange("", "");
    onChange();
  });
}

function setRange(from, to) {
  byId("from").value = from;
  byId("to").value = to;
}

export function setPlot({ along, from = "", to = "" }) {
  byId("along").replaceChildren(html("option", {}, along));
  setRange(from, to);
}

/** `model` has the formula, its inputs' values, the names that may be varied, and the shape of its value. */
export async function updatePlot(model, signal) {
  let note = "";
  try {
    chart = await sample(model, signal);
    if (chart.curves.some((curve) => !curve.every(Number.isFinite))) note = "Gaps are where a value is NaN or infinite. ";
    const { xs, point, xLabel } = chart;
    if (!(point.x >= xs[0] && point.x <= xs.at(-1))) note += `${xLabel} = ${rounded(point.x)} is outside the range. `;
    note += "Click the plot to move the point.";
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    [chart, note] = [null, `No plot: ${error.message}`];
  }
  byId("plot-note").textContent = note;
  redraw();
}

async function sample({ expr, values, varied, valueShape }, signal) {
  const inputs = [...values].filter(([name, value]) => varied.includes(name) && sizeOf(shapeOf(value)) <= MAX_INPUT_SIZE);
  inputs.sort(([, a], [, b]) => Array.isArray(a) - Array.isArray(b));
  const earlier = byId("along").value;
  const along = offer(byId("along"), inputs.flatMap(([name, value]) => elements(name, shapeOf(value))));
  const element = offer(byId("element"), elements("value", valueShape));
  byId("element-choice").hidden = valueShape.length === 0;
  if (!along) throw new Problem(`it needs a typed input of 1 to ${MAX_INPUT_SIZE} numbers.`);
  if (!element) throw new Problem("the value is empty.");

  if (along.label !== earlier) setRange("", "");
  const start = values.get(along.name);
  const inputSize = sizeOf(shapeOf(start));
  if (POINTS * sizeOf(valueShape) * (1 + inputSize) > MAX_REPLY_NUMBERS) {
    throw new Problem("the value is too large. Sum it, or pick one element of it in the formula.");
  }
  const here = flatNumbers(start)[along.position];
  const [from, to] = range(here);
  const xs = Array.from({ length: POINTS }, (_, i) => from + ((to - from) * i) / (POINTS - 1));
  const request = {
    expr,
    inputs: new Map([...values].filter(([name]) => name !== along.name).map(([name, x]) => [name, asLiteral(x)])),
    wrt: [along.name],
    // The last is the marked point.
    points: [...xs, here].map((x) => new Map([[along.name, asLiteral(replaced(start, along.index, x))]])),
  };
  const { value, gradients } = await call("POST", "v1/grad", request, { signal });
  const ys = value.map((row) => flatNumbers(row)[element.position]);
  // The rule for log(x) gives a number even where log(x) is none.
  const slopes = gradients[along.name].map((row, i) =>
    Number.isNaN(ys[i]) ? NaN : flatNumbers(row)[element.position * inputSize + along.position],
  );
  const point = { x: here, y: ys.pop(), slope: slopes.pop() };
  const moveTo = (x) => {
    setRange(from, to);
    choose(along.name, typed(replaced(start, along.index, x)));
  };
  return { xs, curves: [ys, slopes], point, xLabel: along.label, labels: [element.label, `∂/∂${along.label}`], moveTo };
}

function elements(name, shape) {
  return Array.from({ length: Math.min(sizeOf(shape), MAX_LISTED_ELEMENTS) }, (_, position) => {
    const index = indexAt(position, shape);
    return { name, position, index, label: shape.length ? name + shapeText(index) : name };
  });
}

/** Fills a menu and gives the entry that is chosen, which stays the same if it still can. */
function offer(menu, choices) {
  const chosen = choices.find(({ label }) => label === menu.value) ?? choices[0];
  if (String(choices.map(({ label }) => label)) !== String([...menu.options].map(({ value }) => value))) {
    menu.replaceChildren(...choices.map((choice) => html("option", { selected: choice === chosen }, choice.label)));
  }
  return chosen;
}

/** The ends that were typed, or else round ones on both sides of the input's value. */
function range(here) {
  const centre = Number.isFinite(here) ? Number(here.toPrecision(1)) : 0;
  const reach = Math.max(3, 2 * Math.abs(centre));
  const [from, to] = ["from", "to"].map((id, side) => {
    const field = byId(id);
    field.placeholder = rounded(side ? centre + reach : centre - reach, 2);
    try {
      return parseNumber(field.value.trim() || field.placeholder);
    } catch (error) {
      throw new Problem(`in “${id}”, ${error.message}.`);
    }
  });
  if (!(from < to && Number.isFinite((to - from) * POINTS))) {
    throw new Problem("its range must be finite, and run from a smaller number to a larger.");
  }
  return [from, to];
}

const replaced = (value, [first, ...rest], x) =>
  first === undefined ? x : value.map((item, i) => (i === first ? replaced(item, rest, x) : item));

const typed = (value) => (Array.isArray(value) ? `[${value.map(typed).join(", ")}]` : String(value));
