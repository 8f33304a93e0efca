// Connects the parts: any change reads the formula again. A gradient follows at once, and a fit or a sample on request.

import { showCode, startCode } from "./code.js";
import { refreshContexts, watchContexts } from "./contexts.js";
import { readTable, startData } from "./data.js";
import { button, byId, onEdit } from "./dom.js";
import { startEditor } from "./editor.js";
import { estimate, planEstimation } from "./estimation.js";
import { namesIn } from "./formula-names.js";
import { showFunctions } from "./function-list.js";
import { showGraph, startGraph } from "./graph.js";
import { forgetData, misreadHeadings, readInputs, startInputs, typeInput } from "./inputs.js";
import { isAskingForKey, startKey } from "./key.js";
import { asLiterals, shapeOf, sizeOf } from "./numbers.js";
import { restorePlot, startPlot, updatePlot } from "./plot.js";
import { asResiduals } from "./relations.js";
import { showCautions, showProblem, showResults } from "./results.js";
import { MAX_REPLY_NUMBERS, Outage, Problem, Refusal, call, latestOnly } from "./service.js";
import { chooseTask, showRunning, startTask, taskName } from "./task.js";
import { startWork } from "./work.js";

const RETRY_MS = 2000;

let retry;
let isRunWanted = false;

/**
 * `busy`, `ready`, `failed` or `retrying`; and for a fit or a sample, `waiting` to be asked for, or `running`.
 * What is on show belongs to the inputs only when it is `ready`.
 */
function setState(state) {
  showRunning(state);
  document.body.dataset.state = state;
  byId("copy").disabled = state !== "ready";
}

async function evaluate(signal) {
  const table = await readTable(signal);
  // Neither a lone surrogate nor a NUL can be written in every language.
  const expr = byId("formula").value.replace(/[\0\p{Surrogate}]/gu, "\ufffd");
  if (!expr.trim()) throw new Problem("Type a formula, such as x^2 * sin(y).");
  const names = await readNames(expr, table, signal);

  const { values, wrt, bounds, varied, cautions } = readInputs(names, table, taskName() !== "grad");
  const shapes = new Map([...values].map(([name, value]) => [name, shapeOf(value)]));
  const draw = (more) => call("POST", "v1/graph", { expr, shapes, ...more }, { signal });
  // Most formulas need only the shapes, and the data may be large. In the rest, a value decides a shape.
  const { nodes } = await draw().catch((error) =>
    error instanceof Refusal ? draw({ values: asLiterals(values) }) : Promise.reject(error),
  );
  const [valueShape] = nodes.at(-1).shapes;
  cautions.unshift(...misreadHeadings(expr, names, table));
  const model = { expr, values, wrt, bounds, varied, valueShape, nodes, cautions, hasData: table.columns.size > 0 };
  await (taskName() === "grad" ? differentiate : estimateIfWanted)(model, signal);
}

async function differentiate(model, signal) {
  const { expr, values, wrt, valueShape, nodes, cautions } = model;
  const count = sizeOf(valueShape) * wrt.reduce((sum, name) => sum + sizeOf(shapeOf(values.get(name))), 1);
  if (count > MAX_REPLY_NUMBERS) {
    throw new Problem(`The answer would hold ${count.toLocaleString("en")} numbers. Sum the value, or untick an input.`);
  }
  const request = { expr, inputs: asLiterals(values), wrt };
  const answer = await call("POST", "v1/grad", request, { signal });
  showProblem(null);
  showResults(answer, wrt);
  showCautions(answer.warnings ?? [], cautions);
  showGraph(nodes);
  showCode("v1/grad", request);
  await updatePlot(model, signal);
  signal.throwIfAborted();
  setState("ready");
}

async function estimateIfWanted(model, signal) {
  const plan = planEstimation(model);
  showProblem(null);
  showCautions([], plan.cautions);
  showGraph(model.nodes);
  showCode(plan.route, plan.request);
  if (!isRunWanted) return setState("waiting");
  isRunWanted = false;
  setState("running");
  await estimate(plan, model, signal);
  signal.throwIfAborted();
  setState("ready");
}

async function readNames(expr, table, signal) {
  try {
    return await namesIn(expr, table, signal);
  } catch (error) {
    const residuals = error instanceof Refusal && asResiduals(expr, table, taskName());
    if (residuals) throw offerToFit(residuals, error.place);
    // A heading such as `mass (kg)` is no name, and the service cannot know that it was meant as one.
    if (error instanceof Problem) error.message = [error.message, ...misreadHeadings(expr, [], table)].join(" ");
    throw error;
  }
}

function offerToFit({ expr, lastLine }, place) {
  const accept = () => {
    byId("formula").value = expr;
    byId("formula").focus();
    chooseTask("fit");
    update();
  };
  const problem = new Problem("To fit a model, write its residuals: the data minus the model.", place);
  return Object.assign(problem, { remedy: button(accept, `Write ${lastLine}`) });
}

const evaluateLatest = latestOnly(evaluate, (error) => {
  const isOutage = error instanceof Outage;
  showProblem(isOutage ? `${error.message} Your work is kept, and the page tries again by itself.` : error.message, error);
  showCautions([], []);
  setState("failed");
  if (isOutage) retry = setTimeout(evaluateLatest, RETRY_MS);
});

function update({ andRun = false } = {}) {
  isRunWanted = andRun;
  clearTimeout(retry);
  // What has failed stays faint until something succeeds.
  setState(["failed", "retrying"].includes(document.body.dataset.state) ? "retrying" : "busy");
  evaluateLatest();
}

const run = () => update({ andRun: true });

startKey(() => {
  update();
  refreshContexts();
});
onEdit(byId("formula"), (isReplaced) => {
  if (isReplaced) restorePlot({});
  update();
});
startEditor(byId("formula"));
startInputs(update);
startData((isNew) => {
  if (isNew) {
    forgetData();
    restorePlot({});
  }
  update();
});
startPlot(update, typeInput);
startTask(update, run);
startGraph();
startCode();
showFunctions();
startWork(update, run);
watchContexts(isAskingForKey);
