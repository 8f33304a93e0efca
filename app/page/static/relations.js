// A model is often written `y ~ model`, as in R, or `y = model`. Neither is a formula, but each says what residuals are meant.

import { FUNCTIONS } from "./functions.js";
import { columnNamed } from "./names.js";

// `y ~ normal(m, s)` is a density, and the service says how to write that.
const isDensity = (text) => {
  const called = text.match(/^\w+(?=\()/)?.[0].toLowerCase();
  return ["n", "dnorm"].includes(called) || FUNCTIONS.some(({ name }) => [`${called}_lpdf`, `${called}_lpmf`].includes(name));
};

/** The formula (`expr`) with its `lastLine` written as residuals, or null if that line is no such relation. */
export function asResiduals(expr, table, task) {
  const [, before, left, sign, right, comment] = expr.trimEnd().match(/^([^]*[\n;] *|)([^\n;~=#]+?) *([~=]) *([^\n;~#]+?)( *#.*|)$/) ?? [];
  if (!sign || task === "sample" || isDensity(right) || /[<>!+\-*/]$/.test(left) || right.startsWith("=")) return null;
  // Otherwise it is more likely an assignment, whose last line is still to come.
  if (sign === "=" && !columnNamed(left.trim(), table)) return null;
  const lastLine = `${left.trim()} - (${right})`;
  return { expr: before + lastLine + comment, lastLine };
}
