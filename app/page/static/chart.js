// Draws a function above its derivative, on one horizontal axis.

import { clamp, extent, line, roundedTo, scale, tickLabel, ticks, widthOf, within } from "./axes.js";
import { html, svg } from "./dom.js";

const MARGIN = { left: 40, right: 10, top: 22, bottom: 36 };
const PANELS = [{ top: MARGIN.top, height: 170 }, { top: MARGIN.top + 170 + 30, height: 120 }];
const BOTTOM = PANELS[1].top + PANELS[1].height;

/** The picture, and under it the numbers at the pointer: as ordinary text, so that they wrap and are never cut off. */
export function drawChart({ xs, curves, point, xLabel, labels, moveTo }, width) {
  const [from, to] = [xs[0], xs.at(-1)];
  const breaks = jumps(xs, ...curves);
  const axes = curves.map((ys, i) => {
    const [low, high] = extent(ys, breaks.size > 0 || ys.some((y) => Math.abs(y) === Infinity));
    return { low, high, yTicks: ticks(low, high, PANELS[i].height / 34) };
  });
  // The margins make room for the labels: one that is cut off would read as another number.
  const xWidth = widthOf(ticks(from, to, 8));
  const left = Math.max(MARGIN.left, xWidth / 2, 8 + widthOf(axes.flatMap(({ yTicks }) => yTicks)));
  const right = width - Math.max(MARGIN.right, xWidth / 2);
  const toX = scale(from, to, left, right);
  const xTicks = ticks(from, to, (right - left) / (1.3 * xWidth + 24));
  const readouts = labels.map((_, i) => html("span", { class: `readout ${i ? "of-derivative" : "of-function"}` }));
  const cursor = svg("path", { class: "cursor" });

  const panels = curves.map((ys, i) => {
    const { top, height } = PANELS[i];
    const { low, high, yTicks } = axes[i];
    const toY = scale(low, high, top + height, top);
    const marked = i ? point.slope : point.y;
    const reach = (to - from) / 9;
    const tangent = [-reach, reach].map((step) => [point.x + step, point.y + step * point.slope]);
    const isMarked = Number.isFinite(marked) && point.x >= from && point.x <= to;
    // A nested picture cuts off what lies outside it.
    const frame = { x: left, y: top, width: right - left, height, viewBox: `${left} ${top} ${right - left} ${height}` };
    return svg(
      "g",
      { class: i ? "derivative" : "function" },
      svg("text", { class: "title", x: MARGIN.left, y: top - 7 }, labels[i]),
      xTicks.map((x) => svg("path", { class: "grid", d: `M${toX(x)} ${top}v${height}` })),
      yTicks.map((y) => svg("path", { class: y ? "grid" : "zero", d: `M${left} ${toY(y)}H${right}` })),
      yTicks.map((y) => svg("text", { class: "y-tick", x: left - 6, y: toY(y) + 4 }, tickLabel(y))),
      svg(
        "svg",
        frame,
        svg("path", { class: "curve", d: line(xs.map((x, k) => [x, ys[k]]), toX, toY, breaks) }),
        isMarked && !i && svg("path", { class: "tangent", d: line(tangent, toX, toY, new Set()) }),
        isMarked && svg("circle", { cx: toX(point.x), cy: toY(marked), r: 4.5 }),
      ),
    );
  });

  function readOut(x, ...ys) {
    readouts.forEach((text, i) => (text.textContent = `${within(ys[i], axes[i].low, axes[i].high)} at ${xLabel} = ${within(x, from, to)}`));
    cursor.setAttribute("d", x >= from && x <= to ? `M${toX(x)} ${MARGIN.top}V${BOTTOM}` : "");
  }
  const readOutPoint = () => readOut(point.x, point.y, point.slope);
  const nearest = (event) => {
    const share = (event.clientX - event.currentTarget.getBoundingClientRect().left - left) / (right - left);
    return Math.round(clamp(share, 0, 1) * (xs.length - 1));
  };
  readOutPoint();
  const picture = svg(
    "svg",
    {
      width,
      height: BOTTOM + MARGIN.bottom,
      role: "img",
      "aria-label": `${labels.join(" and ")}, for ${xLabel} from ${tickLabel(from)} to ${tickLabel(to)}`,
      pointermove: (event) => readOut(...[xs, ...curves].map((numbers) => numbers[nearest(event)])),
      pointerleave: readOutPoint,
      click: (event) => moveTo(roundedTo(xs[nearest(event)], xs[1] - from)),
    },
    cursor,
    panels,
    xTicks.map((x) => svg("text", { class: "x-tick", x: toX(x), y: BOTTOM + 16 }, tickLabel(x))),
    svg("text", { class: "x-tick", x: (left + right) / 2, y: BOTTOM + 32 }, xLabel),
  );
  return [picture, html("p", { class: "readouts" }, readouts)];
}

/** Whether the slopes contradict the steps between the points: then the curve through them is not the function's. */
export function isTooCoarse({ xs, curves: [ys, slopes] }) {
  const [low, high] = extent(ys, true);
  const error = (i) => Math.abs(ys[i] - ys[i - 1] - ((xs[i] - xs[i - 1]) * (slopes[i] + slopes[i - 1])) / 2);
  return xs.filter((_, i) => i > 0 && error(i) > (high - low) / 4).length > xs.length / 8;
}

/** The points to which the function jumps, as at a pole or a step: neither end's slope leads that way or that far. */
function jumps(xs, ys, slopes) {
  const [low, high] = extent(ys, true);
  const isJump = (i) => {
    const rise = ys[i] - ys[i - 1];
    const explained = Math.max(...[i - 1, i].map((k) => Math.sign(rise) * slopes[k] * (xs[i] - xs[i - 1])));
    return Math.abs(rise) > (high - low) / 50 && explained < Math.abs(rise) / 10;
  };
  return new Set([...xs.keys()].filter((i) => i > 0 && isJump(i)));
}
