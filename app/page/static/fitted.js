// A fit knows only residuals. This finds out, by evaluating them with other data, what was measured and what the
// model's curve is. Each guess is checked against the fit's own residuals, and dropped if it fails.

import { asLiterals, flatNumbers, isComplex, shapeOf } from "./numbers.js";
import { Refusal, call } from "./service.js";

const POINTS = 241;
const USUAL_AXES = ["x", "t"];
const MAX_TRIED = 12;
// Of the data's range, which is far less than a pixel, and more than a solver's error.
const TOLERANCE = 1e-4;

const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, Math.abs(number)), 0);

const agree = (some, others, size) => some.every((number, i) => Math.abs(number - others[i]) <= size);

/**
 * The `residuals` at the solution, and the data to plot them along (`x`, as `{name, values, isLog}`). Where they can
 * be told, also what was `measured`, the model's `fitted` values for it, and its `curve` as points.
 */
export async function findFitted({ expr, values, wrt, valueShape, nodes }, solution, signal) {
  const read = (value) => (Array.isArray(value) ? value.map(read) : Number(value));
  const atSolution = new Map([...values, ...wrt.map((name) => [name, read(solution[name])])]);
  /** The residuals with some inputs changed. Where the formula cannot take those, they are NaN. */
  const evaluate = async (changes, length) => {
    try {
      const { value } = await call("POST", "v1/grad", { expr, inputs: asLiterals([...atSolution, ...changes]) }, { signal });
      const numbers = flatNumbers(isComplex(value) ? [value.value, value.imag] : value);
      if (numbers.length === (length ?? numbers.length)) return numbers;
    } catch (error) {
      if (!(error instanceof Refusal) || length === undefined) throw error;
    }
    return Array(length).fill(NaN);
  };

  const residuals = await evaluate([]);
  if (nodes.at(-1).dtypes[0].startsWith("complex")) {
    return { residuals, x: { name: "real parts, then imaginary parts", values: [...residuals.keys()] } };
  }
  const isData = ([name, value]) => !wrt.includes(name) && valueShape.length === 1 && String(shapeOf(value)) === String(valueShape);
  const data = [...values].filter(isData).map(([name, numbers]) => ({ name, values: numbers }));
  const nudge = (value) => (Array.isArray(value) ? value.map(nudge) : value * 1.01 || 0.01);
  const nudged = wrt.map((name) => [name, nudge(atSolution.get(name))]);
  const found = [];
  for (const column of data.length > MAX_TRIED ? [] : data) {
    const fitted = await fittedFor(column, residuals, nudged, evaluate);
    if (fitted) found.push({ measured: column, fitted });
  }
  // In y - baseline - a*x, either of two columns could be the measured one.
  const { measured, fitted } = (found.length === 1 ? found[0] : found.find((each) => each.measured.name === "y")) ?? {};

  const others = data.filter((column) => column !== measured);
  const rank = ({ name }) => (USUAL_AXES.includes(name) ? 0 : name === "y" ? 2 : 1);
  const axes = others.filter((column) => column.values.every(Number.isFinite)).sort((a, b) => rank(a) - rank(b)).map(asAxis);
  for (const x of measured ? axes : []) {
    const curve = await curveAlong(x, others, measured, fitted, evaluate);
    if (curve) return { residuals, x, measured, fitted, curve };
  }
  return { residuals, x: axes[0] ?? { name: "element", values: [...residuals.keys()] }, measured, fitted };
}

/** If each residual is `slope * (y - model)`, this gives the `slopes` and the `model`, from two trial values of y. */
async function solveFor({ name, values }, changes, length, evaluate) {
  const step = largest(values) || 1;
  const at = (y) => evaluate([...changes, [name, Array(length).fill(y)]], length);
  const [atZero, atStep] = [await at(0), await at(step)];
  const slopes = atZero.map((residual, i) => (atStep[i] - residual) / step);
  return { slopes, model: atZero.map((residual, i) => -residual / slopes[i]) };
}

/** The model's values, if the column is what was measured: each residual is a fixed multiple of its distance from them. */
async function fittedFor(column, residuals, nudged, evaluate) {
  const { length } = residuals;
  const { slopes, model } = await solveFor(column, [], length, evaluate);
  const implied = column.values.map((y, i) => y - residuals[i] / slopes[i]);
  if (!agree(model, implied, toleranceFor(column.values))) return null;
  // The residuals of a*x - y are a multiple of a distance in x too, but that multiple changes with the unknowns.
  const elsewhere = await solveFor(column, nudged, length, evaluate);
  return slopes.every((slope, i) => Math.abs(elsewhere.slopes[i] / slope - 1) < 1e-6) ? implied : null;
}

function toleranceFor(values) {
  return TOLERANCE * largest(values.map((y) => y - values[0])) + 1e-12 * largest(values);
}

/** Doses and their like, which crowd at the low end, get a logarithmic axis. */
function asAxis(column) {
  const sorted = Float64Array.from(column.values).sort();
  const [low, median, high] = [sorted[0], sorted[sorted.length >> 1], sorted.at(-1)];
  return { ...column, low, high, isLog: low > 0 && high >= 100 * low && median < high / 5 };
}

/** Null unless it passes through every fitted value, as it does not if another column or a neighbouring row matters. */
async function curveAlong({ name, values, low, high, isLog }, others, measured, fitted, evaluate) {
  if (low === high) return null;
  const between = (share) => (isLog ? low * (high / low) ** share : low + (high - low) * share);
  const grid = Array.from({ length: POINTS }, (_, i) => between((i + 0.5) / POINTS));
  const xs = [...new Set([...values, ...grid])].sort((a, b) => a - b);
  const changes = others.map((column) => [column.name, column.name === name ? xs : xs.map(() => column.values[0])]);
  const { model } = await solveFor(measured, changes, xs.length, evaluate);
  const curve = new Map(xs.map((x, i) => [x, model[i]]));
  return agree(values.map((x) => curve.get(x)), fitted, toleranceFor(measured.values)) ? [...curve] : null;
}
