// The formula's inputs: a row for each of its names.

import { droppedRows } from "./data-report.js";
import { byId } from "./dom.js";
import { InputRow } from "./input-row.js";
import { asProduct } from "./names.js";
import { Problem } from "./service.js";

// Rows outlive their names, so a name that is mistyped for a moment keeps its value.
const rows = new Map();
let changed = () => {};

const listed = (words) => new Intl.ListFormat("en").format(words);

function rowOf(name) {
  if (!rows.has(name)) rows.set(name, new InputRow(name, {}, changed));
  return rows.get(name);
}

export function startInputs(onChange) {
  changed = onChange;
  byId("inputs").addEventListener("input", (event) => event.target.type === "checkbox" && changed());
}

export const typeInput = (name, text) => rowOf(name).type(text);

export const forgetData = () => rows.forEach((row) => row.forgetData());

export const saveInputs = () => [...rows].map(([name, row]) => [name, row.save()]);

export function restoreInputs(saved) {
  rows.clear();
  for (const [name, state] of saved) rows.set(name, new InputRow(name, state, changed));
}

/**
 * Shows the rows of these names. Gives their `values`, the names that are ticked (`wrt`), those that are no
 * columns (`varied`), and `cautions` to show beside the answer. When `isEstimating`, the ticked ones have `bounds`.
 */
export function readInputs(names, table, isEstimating) {
  const used = names.map(rowOf);
  for (const row of used) {
    row.show(table);
    row.showRole(isEstimating);
  }
  const list = byId("inputs");
  // Putting a row back would take the focus from it.
  if (used.length !== list.children.length || used.some((row, i) => row.element !== list.children[i])) {
    const focused = document.activeElement;
    list.replaceChildren(...used.map((row) => row.element));
    if (list.contains(focused)) focused.focus();
  }
  const doubtful = used.find((row) => row.isInDoubt);
  if (doubtful) throw new Problem(doubtful.question);
  const typed = used.filter((row) => !row.column);
  const ticked = used.filter((row) => row.isTicked);
  const unknowns = isEstimating ? ticked : [];
  const dropped = typed.length < used.length ? droppedRows(table.report) : [];
  return {
    values: new Map(used.map((row) => [row.name, row.value()])),
    wrt: ticked.map((row) => row.name),
    bounds: new Map(unknowns.map((row) => [row.name, row.bounds()])),
    varied: typed.map((row) => row.name),
    cautions: [...cautionsFor(typed, unknowns, names, table), ...dropped],
  };
}

function cautionsFor(typed, unknowns, names, table) {
  // An unknown's value is only its start, so it needs no excuse.
  const given = typed.filter((row) => !unknowns.includes(row));
  const namesOf = (origin, among = given) => among.filter((row) => row.origin === origin).map((row) => row.name);
  const [assumed, leftOver] = [namesOf("assumed"), table.columns.size ? namesOf("left over") : []];
  const have = (some) => `${listed(some)} ${some.length > 1 ? "have" : "has"}`;
  const lack = table.columns.size ? "no column and no typed value" : "no value yet";
  const passedOver = typed.filter((row) => row.nearColumns.length);
  const products = namesOf("assumed", typed).map((name) => [name, asProduct(name, [...names, ...table.columns.keys()])]);
  return [
    ...(assumed.length ? [`${have(assumed)} ${lack}, so 1 is assumed.`] : []),
    ...products.filter(([, product]) => product).map(([name, product]) => `${name} is one name. To multiply, write ${product}.`),
    ...(leftOver.length ? [`${have(leftOver)} ${lack}, so an example's value is used.`] : []),
    ...passedOver.map(({ name, nearColumns }) => `${name} is the typed value, and not the column “${nearColumns[0].heading}”.`),
  ];
}

/** Cautions for headings that stand in the formula but mean something else there, as `pi`, `x²` and `a-b` do. */
export function misreadHeadings(expr, names, table) {
  const isInName = (character) => /[\p{L}\p{N}_.]/u.test(character ?? "");
  const stands = (heading) =>
    expr.split(heading).some((before, i, parts) => i + 1 < parts.length && !isInName(before.at(-1)) && !isInName(parts[i + 1][0]));
  return [...table.columns.values()]
    .filter(({ name, heading }) => name !== heading && !names.includes(name) && !names.includes(heading) && stands(heading))
    .map(({ name, heading }) => `In the formula, “${heading}” does not mean the column. For the column, write ${name}.`);
}
