// Shows the value and the gradients with all their digits, or else what is wrong and where.

import { byId, html, showOrHide } from "./dom.js";
import { isComplex, shapeOf, shapeText } from "./numbers.js";

const SHOWN_PER_AXIS = [200, 12, 4];
const AROUND_THE_FAULT = 24;

export function showResults({ value, gradients }, wrt) {
  const rows = [["value", value], ...wrt.map((name) => [`∂/∂${name}`, gradients[name]])];
  byId("results").replaceChildren(
    ...rows.map(([label, answer]) => {
      const numbers = isComplex(answer) ? joined(answer.value, answer.imag) : answer;
      const shape = shapeOf(numbers);
      const shown = SHOWN_PER_AXIS[shape.length - 1] ?? 2;
      const term = html("dt", {}, label, shape.length > 0 && html("small", {}, shapeText(shape)));
      const kind = ["scalar", "vector"][shape.length] ?? "matrix";
      return html("div", { class: kind }, term, html("dd", {}, written(numbers, shown, 1)));
    }),
  );
}

/** Each complex number as a formula would have it. */
function joined(real, imag) {
  if (Array.isArray(real)) return real.map((item, i) => joined(item, imag[i]));
  return `${real} ${String(imag).startsWith("-") ? "-" : "+"} ${String(imag).replace(/^-/, "")}j`;
}

function written(value, shown, depth) {
  if (!Array.isArray(value)) return String(value);
  const items = value.slice(0, shown).map((item) => written(item, shown, depth + 1));
  if (value.length > shown) items.push(`… ${value.length - shown} more`);
  return `[${items.join(Array.isArray(value[0]) ? `,\n${" ".repeat(depth)}` : ", ")}]`;
}

/** Sentences that the reader needs before trusting the answer: the service's, and the page's own. */
export function showCautions(warnings, cautions) {
  // The service quotes the formula between backticks.
  const withCode = (warning) => warning.split(/`([^`]+)`/).map((part, i) => (i % 2 ? html("code", {}, part) : part));
  showOrHide(byId("cautions"), ...[...warnings.map(withCode), ...cautions].map((sentence) => html("li", {}, sentence)));
}

/** With no message, clears it. It also shows the `place` in the formula, or a button that is the `remedy`. */
export function showProblem(message, { place, remedy } = {}) {
  // Only a word that cannot be one of the user's names gets a capital.
  const sentence = message?.replace(/^(the|line|column|input) /, (word) => word[0].toUpperCase() + word.slice(1));
  // A screen reader would say it again at every retry.
  if (!place && sentence === byId("problem").textContent) return;
  showOrHide(byId("problem"), sentence, remedy ?? (place && pointer(place)));
  byId("formula").setAttribute("aria-invalid", String(Boolean(place)));
}

function pointer({ line, column }) {
  const formula = byId("formula");
  const lines = formula.value.split("\n");
  // The service counts code points, and a text area counts UTF-16 units.
  const characters = [...(lines[line - 1] ?? "")];
  const [before, fault, after] = [characters.slice(0, column - 1), characters[column - 1] ?? " ", characters.slice(column)];
  const offset = [...lines.slice(0, line - 1), before.join("")].join("\n").length;
  const select = () => {
    formula.focus();
    formula.setSelectionRange(offset, offset + fault.length);
  };
  return html(
    "button",
    { type: "button", title: "Go to this place", click: select },
    (before.length > AROUND_THE_FAULT ? "…" : "") + before.slice(-AROUND_THE_FAULT).join(""),
    html("mark", {}, fault),
    after.slice(0, AROUND_THE_FAULT).join("") + (after.length > AROUND_THE_FAULT ? "…" : ""),
  );
}
