// The figures of a fit (the curve over the data, and the residuals) and of a sample (traces and histograms).

import { extent, line, scale, tickLabel, ticks, widthOf } from "./axes.js";
import { byId, onResize, svg } from "./dom.js";
import { elements, flatNumbers, shapeOf, sizeOf } from "./numbers.js";

const MARGIN = { left: 44, right: 12, top: 22, bottom: 36 };
const LEAST_WIDTH = 240;
const MANY_DOTS = 300;
const MAX_TRACES = 12;
const MAX_TRACE_POINTS = 1000;
const BINS = 30;

let shown = null;

const redraw = () => byId("figures").replaceChildren(...(shown?.draw?.(Math.max(byId("figures").clientWidth, LEAST_WIDTH)) ?? []));

onResize(byId("figures"), redraw);

/** `figures` has a `note`, and `draw(width)` to make the pictures. With none, their card is hidden. */
export function showFigures(figures) {
  shown = figures || null;
  byId("figures-card").hidden = !shown;
  byId("figures-note").textContent = shown?.note ?? "";
  redraw();
}

/** Takes what `findFitted` gives. */
export function fitFigures({ residuals, x, measured, fitted, curve }) {
  const xAxis = { label: x.name, isLog: x.isLog, range: extent(x.isLog ? x.values.map(Math.log10) : x.values) };
  const along = (ys) => ys.map((y, i) => [x.values[i], y]);
  const ofResiduals = {
    title: "residuals",
    height: measured ? 90 : 220,
    range: extent([0, ...residuals]),
    marks: (toX, toY) => dots("residuals", along(residuals), toX, toY),
  };
  if (!measured) {
    const note = "There is no curve, since the page cannot tell what was measured. It can in model - y, y - model and (y - model) / sigma.";
    return { note, draw: (width) => stacked([ofResiduals], xAxis, width) };
  }
  const range = extent([...measured.values, ...fitted]);
  const drawModel = (toX, toY) =>
    curve
      ? svg("path", { class: "curve", d: line(curve, toX, toY, poles(curve, range)) })
      : svg("path", { class: "crosses", d: marked(along(fitted), toX, toY, "m-4 0h8m-4 -4v8") });
  const marks = (toX, toY) => [dots("measured", along(measured.values), toX, toY), drawModel(toX, toY)];
  const ofData = { title: `${measured.name}, and the ${curve ? "fitted curve" : "fitted values (+)"}`, height: 200, range, marks };
  const note = curve ? "" : `The model is no function of ${x.name} alone, so it is shown only at the data.`;
  return { note, draw: (width) => stacked([ofData, ofResiduals], xAxis, width) };
}

/** Where the curve leaves the picture at one edge and comes back at the other. */
function poles(curve, [low, high]) {
  const side = (i) => (curve[i][1] > high) - (curve[i][1] < low);
  return new Set([...curve.keys()].filter((i) => i > 0 && side(i) * side(i - 1) < 0));
}

/** One path for all the points, and one mark for those on the same spot, since there may be very many. */
function marked(points, toX, toY, mark) {
  const half = (pixels) => Math.round(2 * pixels) / 2;
  const finite = points.filter(([, y]) => Number.isFinite(y));
  return [...new Set(finite.map(([x, y]) => `M${half(toX(x))} ${half(toY(y))}${mark}`))].join("");
}

const dots = (kind, points, toX, toY) =>
  svg("path", { class: `dots ${kind}${points.length > MANY_DOTS ? " many" : ""}`, d: marked(points, toX, toY, "h0") });

/** `draws[name]` is by chain and draw. */
export function drawsFigures(draws) {
  const shapes = Object.entries(draws).map(([name, chains]) => [name, shapeOf(chains).slice(2)]);
  const series = shapes.flatMap(([name, shape]) => elements(name, shape)).slice(0, MAX_TRACES).map(({ name, label, index }) => {
    const pick = (draw) => index.reduce((part, i) => part[i], draw);
    return { label, chains: draws[name].map((chain) => flatNumbers(chain.map(pick))) };
  });
  const count = shapes.reduce((sum, [, shape]) => sum + sizeOf(shape), 0);
  const draw = (width) => {
    const [left, right] = width < 2 * LEAST_WIDTH ? [width, width] : [Math.floor(0.6 * width), Math.floor(0.4 * width)];
    return series.flatMap((each) => [...trace(each, left), ...histogram(each, right)]);
  };
  return { draw, note: `Each chain has a colour.${count > series.length ? ` Only the first ${series.length} elements are drawn.` : ""}` };
}

function trace({ label, chains }, width) {
  const { length } = chains[0];
  const stride = Math.ceil(length / MAX_TRACE_POINTS);
  const thinned = (chain) => [...chain.entries()].filter(([i]) => i % stride === 0);
  const marks = (toX, toY) => chains.map((chain) => svg("path", { class: "trace", d: line(thinned(chain), toX, toY, new Set()) }));
  return stacked([{ title: `trace of ${label}`, height: 90, range: extent(chains.flat()), marks }], { label: "draw", range: [0, length] }, width);
}

function histogram({ label, chains }, width) {
  const numbers = chains.flat().filter(Number.isFinite);
  const [low, high] = extent(numbers);
  const step = (high - low) / BINS;
  const counts = Array(BINS).fill(0);
  for (const number of numbers) counts[Math.floor((number - low) / step)]++;
  const marks = (toX, toY) =>
    counts.map((count, i) => {
      const [x, y] = [toX(low + i * step), toY(count)];
      return svg("rect", { class: "bar", x, y, width: 0.9 * (toX(low + (i + 1) * step) - x), height: toY(0) - y });
    });
  const panel = { title: `histogram of ${label}`, height: 90, range: [0, 1.05 * Math.max(1, ...counts)], marks };
  return stacked([panel], { label, range: [low, high] }, width);
}

/**
 * A picture for each panel, on one horizontal axis, which the last one labels. A panel has a `title`, a `height`,
 * a `range`, and `marks(toX, toY)`. A logarithmic axis has its range as powers of ten.
 */
function stacked(panels, { label, range: [from, to], isLog }, width) {
  const yTicks = panels.map(({ range, height }) => ticks(...range, height / 22));
  const ticksFor = (count) =>
    isLog ? ticks(from, to, count).filter(Number.isInteger).map((power) => Number(`1e${power}`)) : ticks(from, to, count);
  const xWidth = widthOf(ticksFor(8));
  const left = Math.max(MARGIN.left, xWidth / 2, 8 + widthOf(yTicks.flat()));
  const right = width - Math.max(MARGIN.right, xWidth / 2);
  const xTicks = ticksFor((right - left) / (1.3 * xWidth + 24));
  const place = scale(from, to, left, right);
  const toX = isLog ? (x) => place(Math.log10(x)) : place;

  return panels.map(({ title, height, range, marks }, i) => {
    const [top, bottom, isLast] = [MARGIN.top, MARGIN.top + height, i === panels.length - 1];
    const toY = scale(...range, bottom, top);
    const frame = { x: left, y: top, width: right - left, height, viewBox: `${left} ${top} ${right - left} ${height}` };
    return svg(
      "svg",
      { width, height: bottom + (isLast ? MARGIN.bottom : 4), role: "img", "aria-label": `${title}, along ${label}` },
      svg("text", { class: "title", x: MARGIN.left, y: top - 7 }, title),
      xTicks.map((x) => svg("path", { class: "grid", d: `M${toX(x)} ${top}v${height}` })),
      yTicks[i].map((y) => svg("path", { class: y ? "grid" : "zero", d: `M${left} ${toY(y)}H${right}` })),
      yTicks[i].map((y) => svg("text", { class: "y-tick", x: left - 6, y: toY(y) + 4 }, tickLabel(y))),
      svg("svg", frame, marks(toX, toY)),
      isLast && xTicks.map((x) => svg("text", { class: "x-tick", x: toX(x), y: bottom + 16 }, tickLabel(x))),
      isLast && svg("text", { class: "x-tick", x: (left + right) / 2, y: bottom + 32 }, label + (isLog ? " (log scale)" : "")),
    );
  });
}
