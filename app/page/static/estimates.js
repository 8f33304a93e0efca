// The table of a fit's estimates or of a sample's summary, and whether the work converged.

import { within } from "./axes.js";
import { byId, html, showOrHide } from "./dom.js";
import { elements, flatNumbers, rounded, shapeOf, sizeOf } from "./numbers.js";

export function clearEstimates() {
  for (const id of ["estimates", "estimates-note"]) byId(id).replaceChildren();
  showOrHide(byId("verdict"));
}

/** The intervals reach `quantile` errors to each side. */
export function showEstimates({ solution, std_errors: errors, value, dof, converged, message, iterations }, quantile) {
  const cells = ([estimate, error]) => {
    const [middle, ...ends] = [0, -1, 1].map((side) => within(side ? estimate + side * quantile * error : estimate, 0, error || NaN));
    return errors ? [middle, rounded(error, 3), Number.isFinite(error) ? ends.join(" to ") : "none"] : [middle];
  };
  const columns = Object.entries(solution).map(([name, estimates]) => [name, errors ? [estimates, errors[name]] : [estimates]]);
  const cut = showTable(errors ? ["Estimate", "Std. error", "95% interval"] : ["Estimate"], columns, cells);
  const reached = dof === undefined ? "The value is" : `With ${dof} degree(s) of freedom, the sum of squares is`;
  byId("estimates-note").textContent = `${reached} ${rounded(Number(value), 7)}, after ${iterations} iteration(s). ${cut}`;
  showVerdict(converged ? message : "Not converged. These numbers are only where the search stopped.", !converged);
}

export function showSummary({ summary, divergences, seed }) {
  const fields = ["mean", "sd", "q5", "q50", "q95", "ess_bulk", "r_hat"];
  const cells = ([mean, sd, q5, q50, q95, ess, rHat]) => {
    const [middle, ...quantiles] = [mean, q5, q50, q95].map((number) => within(number, 0, sd || NaN));
    return [middle, rounded(sd, 3), ...quantiles, ess.toFixed(0), rHat.toFixed(3)];
  };
  const columns = Object.entries(summary).map(([name, statistics]) => [name, fields.map((field) => statistics[field])]);
  const cut = showTable(["Mean", "SD", "5%", "50%", "95%", "ess_bulk", "r_hat"], columns, cells);
  byId("estimates-note").textContent = `${divergences} divergence(s). The seed is ${seed}. ${cut}`;
}

function showVerdict(sentence, isBad) {
  byId("verdict").classList.toggle("problem", isBad);
  showOrHide(byId("verdict"), sentence);
}

/** Each name has some tensors of one shape, and each element a row of `cells(numbers)`. Says if rows were left out. */
function showTable(headings, tensorsByName, cells) {
  let count = 0;
  const rows = tensorsByName.flatMap(([name, tensors]) => {
    const [shape, flat] = [shapeOf(tensors[0]), tensors.map(flatNumbers)];
    count += sizeOf(shape);
    return elements(name, shape).map(({ label, position }) => {
      const texts = cells(flat.map((numbers) => numbers[position]));
      return html("tr", {}, html("th", { scope: "row" }, label), texts.map((text) => html("td", {}, text)));
    });
  });
  const head = html("tr", {}, ["Name", ...headings].map((text) => html("th", { scope: "col" }, text)));
  byId("estimates").replaceChildren(html("table", {}, html("thead", {}, head), html("tbody", {}, rows)));
  return count > rows.length ? `${count - rows.length} more elements are not shown.` : "";
}
