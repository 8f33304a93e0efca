// A row for each name in the formula: its value, typed or from the CSV, and whether to differentiate for it.

import { byId, html } from "./dom.js";
import { parseValue, rounded } from "./numbers.js";
import { Problem } from "./service.js";

// Rows outlive their names, so a name that is mistyped for a moment keeps its value.
const typedRows = new Map();
const columnRows = new Map();

function makeRow(name, field, isTicked) {
  const tick = html("input", { type: "checkbox", checked: isTicked, "aria-label": `Differentiate for ${name}` });
  const label = html("label", { title: name }, tick, html("code", {}, name));
  return { tick, field, element: html("div", { class: "input" }, label, field) };
}

function typedRow(name) {
  if (!typedRows.has(name)) {
    // To the service `e` is a name like any other, but whoever types e^x means Euler's number.
    const value = name === "e" ? String(Math.E) : "1";
    const field = html("input", { value, "aria-label": `Value of ${name}`, spellcheck: "false", autocomplete: "off" });
    typedRows.set(name, makeRow(name, field, name !== "e"));
  }
  return typedRows.get(name);
}

function columnRow(name, values) {
  if (!columnRows.has(name)) columnRows.set(name, makeRow(name, html("span", { class: "from-csv" }), false));
  const row = columnRows.get(name);
  const start = values.slice(0, 8).map((number) => rounded(number)).join(", ");
  row.field.replaceChildren(html("b", {}, "CSV"), ` ${start}${values.length > 8 ? ", …" : ""}`);
  return row;
}

export function setInput(name, text) {
  typedRow(name).field.value = text;
}

/** Shows the rows of these names, and gives their values and the names that are ticked. */
export function readInputs(names, columns) {
  const rows = names.map((name) => (columns.has(name) ? columnRow(name, columns.get(name)) : typedRow(name)));
  const list = byId("inputs");
  // Putting a row back would take the focus from it.
  if (rows.length !== list.children.length || rows.some((row, i) => row.element !== list.children[i])) {
    const focused = document.activeElement;
    list.replaceChildren(...rows.map((row) => row.element));
    if (list.contains(focused)) focused.focus();
  }
  for (const row of rows) row.field.removeAttribute("aria-invalid");
  return {
    values: new Map(names.map((name, i) => [name, columns.get(name) ?? typedValue(name, rows[i].field)])),
    wrt: names.filter((_, i) => rows[i].tick.checked),
  };
}

function typedValue(name, field) {
  try {
    return parseValue(field.value);
  } catch (error) {
    field.setAttribute("aria-invalid", "true");
    throw new Problem(`The value of ${name}: ${error.message}.`);
  }
}
