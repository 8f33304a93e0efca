// Connects the parts: any change evaluates the formula again.

import { showCode, startCode } from "./code.js";
import { refreshContexts, watchContexts } from "./contexts.js";
import { readTable, startData } from "./data.js";
import { byId, onEdit } from "./dom.js";
import { startEditor } from "./editor.js";
import { namesIn } from "./formula-names.js";
import { showFunctions } from "./function-list.js";
import { showGraph, startGraph } from "./graph.js";
import { forgetData, misreadHeadings, readInputs, startInputs, typeInput } from "./inputs.js";
import { isAskingForKey, startKey } from "./key.js";
import { asLiteral, shapeOf, sizeOf } from "./numbers.js";
import { restorePlot, startPlot, updatePlot } from "./plot.js";
import { showCautions, showProblem, showResults } from "./results.js";
import { Outage, Problem, Refusal, call, latestOnly } from "./service.js";
import { startWork } from "./work.js";

const MAX_REPLY_NUMBERS = 2e6;
const RETRY_MS = 2000;

let retry;

/** `busy`, `ready`, `failed` or `retrying`. What is on show belongs to the inputs only when it is `ready`. */
function setState(state) {
  document.body.dataset.state = state;
  byId("copy").disabled = state !== "ready";
}

async function evaluate(signal) {
  const table = await readTable(signal);
  // Neither a lone surrogate nor a NUL can be written in every language.
  const expr = byId("formula").value.replace(/[\0\p{Surrogate}]/gu, "\ufffd");
  if (!expr.trim()) throw new Problem("Type a formula, such as x^2 * sin(y).");
  const names = await readNames(expr, table, signal);

  const { values, wrt, varied, cautions } = readInputs(names, table);
  const byName = (convert) => new Map([...values].map(([name, value]) => [name, convert(value)]));
  const shapes = byName(shapeOf);
  const draw = (more) => call("POST", "v1/graph", { expr, shapes, ...more }, { signal });
  // Most formulas need only the shapes, and the data may be large. In the rest, a value decides a shape.
  const { nodes } = await draw().catch((error) =>
    error instanceof Refusal ? draw({ values: byName(asLiteral) }) : Promise.reject(error),
  );
  const [valueShape] = nodes.at(-1).shapes;
  const count = sizeOf(valueShape) * wrt.reduce((sum, name) => sum + sizeOf(shapes.get(name)), 1);
  if (count > MAX_REPLY_NUMBERS) {
    throw new Problem(`The answer would hold ${count.toLocaleString("en")} numbers. Sum the value, or untick an input.`);
  }
  const request = { expr, inputs: byName(asLiteral), wrt };
  const answer = await call("POST", "v1/grad", request, { signal });
  showProblem(null);
  showResults(answer, wrt);
  showCautions(answer.warnings ?? [], [...misreadHeadings(expr, names, table), ...cautions]);
  showGraph(nodes);
  showCode(request);
  await updatePlot({ expr, values, varied, wrt, valueShape }, signal);
  signal.throwIfAborted();
  setState("ready");
}

async function readNames(expr, table, signal) {
  try {
    return await namesIn(expr, table, signal);
  } catch (error) {
    // A heading such as `mass (kg)` is no name, and the service cannot know that it was meant as one.
    if (error instanceof Problem) error.message = [error.message, ...misreadHeadings(expr, [], table)].join(" ");
    throw error;
  }
}

const evaluateLatest = latestOnly(evaluate, (error) => {
  const isOutage = error instanceof Outage;
  showProblem(isOutage ? `${error.message} Your work is kept, and the page tries again by itself.` : error.message, error.place);
  showCautions([], []);
  setState("failed");
  if (isOutage) retry = setTimeout(evaluateLatest, RETRY_MS);
});

function update() {
  clearTimeout(retry);
  // What has failed stays faint until something succeeds.
  setState(["failed", "retrying"].includes(document.body.dataset.state) ? "retrying" : "busy");
  evaluateLatest();
}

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
startGraph();
startCode();
showFunctions();
startWork(update);
watchContexts(isAskingForKey);
