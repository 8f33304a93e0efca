// Ranges, ticks and lines, for any figure.

import { rounded } from "./numbers.js";

const CHARACTER_WIDTH = 7;

/** With enough digits to tell it from its neighbours, however narrow the range. */
export function within(number, low, high) {
  const needed = 3 + Math.ceil(Math.log10(Math.abs(number) / (high - low)));
  return rounded(number, clamp(needed || 0, 5, 17));
}

export const tickLabel = (number) => rounded(number, 15);

export const widthOf = (numbers) => CHARACTER_WIDTH * Math.max(0, ...numbers.map((number) => tickLabel(number).length));

export const clamp = (number, low, high) => Math.min(Math.max(number, low), high);

/** In halves, so that the widest range of floats does not overflow; clamped to what SVG can draw. */
export const scale = (low, high, start, end) => (number) =>
  Number(clamp(start + ((number / 2 - low / 2) / (high / 2 - low / 2)) * (end - start), -1e6, 1e6).toFixed(2));

/** To the decimal place of `step`. */
export function roundedTo(number, step) {
  const exponent = Math.floor(Math.log10(step));
  const short = Number(`${Math.round(number / 10 ** exponent)}e${exponent}`);
  return Number.isFinite(short) ? short : number;
}

/** About `count` round numbers in the range. */
export function ticks(low, high, count) {
  const least = (high / 2 - low / 2) / (Math.max(count, 2) / 2);
  const unit = 10 ** Math.floor(Math.log10(least));
  const step = unit * ([1, 2, 5].find((factor) => factor * unit * 1.3 >= least) ?? 10);
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, 40);
  return Array.from({ length }, (_, i) => roundedTo((first + i) * step, step));
}

/** The range to show. Beside a pole it leaves out the extremes, which would flatten all the rest. */
export function extent(ys, hasPole) {
  const sorted = ys.filter(Number.isFinite).sort((a, b) => a - b);
  let [low, high] = [sorted[0] ?? 0, sorted.at(-1) ?? 0];
  const cut = Math.floor(sorted.length / 20);
  const [innerLow, innerHigh] = [sorted[cut], sorted.at(-1 - cut)];
  const inner = innerHigh - innerLow;
  if (hasPole && inner > 0 && high - low > 4 * inner) {
    [low, high] = [Math.max(low, innerLow - inner / 2), Math.min(high, innerHigh + inner / 2)];
  }
  // A curve that is flat but for rounding is drawn flat.
  const size = Math.max(Math.abs(low), Math.abs(high));
  const room = size < 1e-300 ? 1 : high - low > size * 1e-11 ? high / 14 - low / 14 : size / 2;
  return [Math.max(low - room, -Number.MAX_VALUE), Math.min(high + room, Number.MAX_VALUE)];
}

/** Lifts the pen at the breaks and where a value is not finite. A point on its own is a dot. */
export function line(points, toX, toY, breaks) {
  const stroke = ([x, y], i) => {
    if (!Number.isFinite(y)) return "";
    const isJoined = i > 0 && Number.isFinite(points[i - 1][1]) && !breaks.has(i);
    return isJoined ? `L${toX(x)} ${toY(y)}` : `M${toX(x)} ${toY(y)}h0`;
  };
  return points.map(stroke).join("");
}
