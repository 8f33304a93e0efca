// Connects the parts: any change evaluates the formula again.

import { showCode, startCode } from "./code.js";
import { refreshContexts, watchContexts } from "./contexts.js";
import { readAgain, readColumns, setCsv, startData } from "./data.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { showGraph, startGraph } from "./graph.js";
import { readInputs, setInput } from "./inputs.js";
import { isAskingForKey, startKey } from "./key.js";
import { asLiteral, shapeOf, sizeOf } from "./numbers.js";
import { setPlot, startPlot, updatePlot } from "./plot.js";
import { showProblem, showResults } from "./results.js";
import { Problem, call, latestOnly } from "./service.js";

const MAX_REPLY_NUMBERS = 2e6;

let parsed = { expr: null, names: [] };

/** `busy`, `ready`, `failed` or `retrying`. What is on show belongs to the inputs only when it is `ready`. */
function setState(state) {
  document.body.dataset.state = state;
  byId("copy").disabled = state !== "ready";
}

async function evaluate(signal) {
  const columns = readColumns();
  if (columns === null) return; // the CSV's arrival starts this again
  // Neither a lone surrogate nor a NUL can be written in every language.
  const expr = byId("formula").value.replace(/[\0\p{Surrogate}]/gu, "\ufffd");
  if (!expr.trim()) throw new Problem("Type a formula, such as x^2 * sin(y).");
  if (expr !== parsed.expr) parsed = { expr, ...(await call("POST", "v1/graph", { expr }, { signal })) };

  const { values, wrt } = readInputs(parsed.names, columns);
  const varied = parsed.names.filter((name) => !columns.has(name));
  const byName = (convert) => new Map([...values].map(([name, value]) => [name, convert(value)]));
  const shapes = byName(shapeOf);
  const { nodes } = await call("POST", "v1/graph", { expr, shapes }, { signal });
  const [valueShape] = nodes.at(-1).shapes;
  const count = sizeOf(valueShape) * wrt.reduce((sum, name) => sum + sizeOf(shapes.get(name)), 1);
  if (count > MAX_REPLY_NUMBERS) {
    throw new Problem(`The answer would hold ${count.toLocaleString("en")} numbers. Sum the value, or untick an input.`);
  }
  const request = { expr, inputs: byName(asLiteral), wrt };
  const answer = await call("POST", "v1/grad", request, { signal });
  showProblem(null);
  showResults(answer, wrt);
  showGraph(nodes);
  showCode(request);
  await updatePlot({ expr, values, varied, valueShape }, signal);
  setState("ready");
}

const evaluateLatest = latestOnly(evaluate, (message) => {
  showProblem(message);
  setState("failed");
});

function update() {
  // What has failed stays faint until something succeeds.
  if (document.body.dataset.state === "failed") document.body.dataset.state = "retrying";
  else if (document.body.dataset.state !== "retrying") setState("busy");
  evaluateLatest();
}

function openExample({ formula, inputs, csv = "", plot }) {
  byId("formula").value = formula;
  for (const [name, text] of Object.entries(inputs)) setInput(name, text);
  setPlot(plot);
  setCsv(csv);
}

startKey(() => {
  readAgain();
  refreshContexts();
});
startData(update);
startPlot(update, (name, text) => {
  setInput(name, text);
  update();
});
startGraph();
startCode();
byId("formula-card").addEventListener("input", update);
for (const [name, example] of Object.entries(EXAMPLES)) {
  byId("examples").append(html("button", { type: "button", click: () => openExample(example) }, name));
}
openExample(Object.values(EXAMPLES)[0]);
watchContexts(isAskingForKey);
