// What to do with the formula: `grad`, `fit` or `sample`. The last two have options, and run only when asked to.

import { byId } from "./dom.js";
import { clearEstimates } from "./estimates.js";
import { showFigures } from "./figures.js";
import { parseNumber } from "./numbers.js";
import { Problem } from "./service.js";

const form = byId("run-form");
const fields = [...form.querySelectorAll("input")];
const stateOf = (field) => (field.type === "checkbox" ? "checked" : "value");

export const taskName = () => byId("tasks").querySelector(":checked").value;

/** Shows the parts of the page that are for this task, and no earlier estimates. */
export function chooseTask(name) {
  for (const choice of byId("tasks").querySelectorAll("input")) choice.checked = choice.value === name;
  for (const part of document.querySelectorAll("[data-for]")) part.hidden = !part.dataset.for.split(" ").includes(name);
  byId("run").textContent = name === "fit" ? "Fit" : "Sample";
  byId("run-status").textContent = "";
  clearEstimates();
  showFigures(null);
}

export const saveTask = () => ({
  name: taskName(),
  options: Object.fromEntries(fields.map((field) => [field.name, field[stateOf(field)]])),
});

export function restoreTask({ name = "grad", options = {} } = {}) {
  for (const field of fields) field[stateOf(field)] = options[field.name] ?? "";
  chooseTask(name);
}

/** The options that were filled in, as a request's fields. Only a fit of a scalar takes `errors`. */
export function readOptions(isScalar) {
  form.classList.toggle("of-scalar", isScalar);
  const isGiven = (field) => !field.parentElement.hidden && (field.name === "errors" ? isScalar && field.checked : field.value.trim());
  return Object.fromEntries(fields.filter(isGiven).map((field) => [field.name, valueOf(field)]));
}

function valueOf({ name, value }) {
  if (name === "errors") return true;
  if (name === "report") return value.split(/[\s,]+/).filter(Boolean);
  try {
    return parseNumber(value.trim());
  } catch (error) {
    throw new Problem(`The option ${name}: ${error.message}.`);
  }
}

/** Told of each new state of the page. Work that any change interrupts is cancelled. */
export function showRunning(state) {
  const [cancel, status] = [byId("cancel"), byId("run-status")];
  const [isRunning, wasRunning] = [state === "running", !cancel.hidden];
  if (isRunning) status.textContent = taskName() === "fit" ? "Fitting…" : "Sampling…";
  else if (wasRunning) status.textContent = { ready: "", failed: "Failed: the reason is under the formula." }[state] ?? "Cancelled.";
  if (!isRunning && document.activeElement === cancel) byId("run").focus();
  cancel.hidden = byId("progress").hidden = !isRunning;
}

export function startTask(onChange, onRun) {
  byId("tasks").addEventListener("change", () => {
    chooseTask(taskName());
    onChange();
  });
  form.addEventListener("input", () => onChange());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onRun();
  });
  byId("cancel").addEventListener("click", () => onChange());
}
