// Makes the request for a fit or a sample, sends it, and shows what comes back.

import { showCode } from "./code.js";
import { showEstimates, showSummary } from "./estimates.js";
import { drawsFigures, fitFigures, showFigures } from "./figures.js";
import { findFitted } from "./fitted.js";
import { asLiterals, shapeOf, sizeOf } from "./numbers.js";
import { showCautions } from "./results.js";
import { MAX_REPLY_NUMBERS, Outage, Problem, call } from "./service.js";
import { readOptions, taskName } from "./task.js";

// Their covariance comes with the answer.
const MAX_UNKNOWNS = 1000;
const [CHAINS, USUAL_DRAWS] = [4, 1000];
const QUANTILE = "root(lambda q: student_t_lcdf(q, dof, 0, 1) - log(0.975), 2)";
const NORMAL_QUANTILE = 1.959963984540054;

/** The `route`, the `request`, and the `cautions` that stand beside its answer. */
export function planEstimation(model) {
  const { expr, values, wrt, bounds, valueShape } = model;
  const isScalar = valueShape.length === 0;
  const options = readOptions(isScalar);
  const count = wrt.reduce((sum, name) => sum + sizeOf(shapeOf(values.get(name))), 0);
  if (!count) throw new Problem("Tick at least one unknown. A model names its coefficients, as in a + b*x - y.");
  if (count > MAX_UNKNOWNS) throw new Problem(`The page estimates ${MAX_UNKNOWNS} numbers at most. Untick the data.`);
  if (sizeOf(valueShape) > MAX_REPLY_NUMBERS) throw new Problem("The value has too many residuals for the page.");

  const request = { expr, inputs: asLiterals(values), wrt };
  for (const [i, side] of ["lower", "upper"].entries()) {
    const given = [...bounds].map(([name, pair]) => [name, pair[i]]).filter(([, bound]) => bound !== null);
    if (given.length) request[side] = asLiterals(given);
  }
  Object.assign(request, options);
  const cautions = [...model.cautions, ...cautionsFor(model, options)];
  if (taskName() === "fit") return { route: isScalar ? "v1/minimize" : "v1/fit", request, cautions };

  if (sizeOf(valueShape) !== 1) {
    throw new Problem("Sample needs one number, the log density, as in sum(normal_lpdf(y, model, sigma)). For residuals, choose Fit.");
  }
  if (count * CHAINS * (options.draws ?? USUAL_DRAWS) > MAX_REPLY_NUMBERS) request.keep_draws = false;
  return { route: "v1/sample", request, cautions };
}

function cautionsFor({ values, wrt, varied, valueShape, hasData }, options) {
  const cautions = hasData && varied.length === values.size ? ["The formula uses no column of the data."] : [];
  if (taskName() !== "fit") return cautions;
  const data = [...values].filter(([name, value]) => !wrt.includes(name) && Array.isArray(value));
  if (valueShape.length === 0 && !options.errors) {
    cautions.push(
      "The value is one number, so Fit minimizes it, and gives no errors. " +
        "For least squares with errors and a curve, leave out the sum and the square, as in a*x + b - y.",
    );
  } else if (valueShape.length > 0 && data.length === 1) {
    cautions.push(`The only data in the formula is ${data[0][0]}. If this is the model alone, subtract what was measured.`);
  }
  return cautions;
}

export async function estimate({ route, request, cautions }, model, signal) {
  try {
    const answer = await call("POST", route, request, { signal });
    if (route === "v1/sample") {
      showSummary(answer);
      showFigures(answer.draws ? drawsFigures(answer.draws) : { note: "There are too many draws to fetch and plot." });
      showCode(route, { ...request, seed: answer.seed });
    } else {
      const quantile = await quantileFor(answer.dof, signal);
      const fitted = route === "v1/fit" && (await findFitted(model, answer.solution, signal));
      showEstimates(answer, quantile);
      showFigures(fitted && fitFigures(fitted));
    }
    showCautions(answer.warnings, cautions);
  } catch (error) {
    // Work that may have run out of time is not sent again unasked.
    throw error instanceof Outage ? new Problem(error.message) : error;
  }
}

/** How many errors a 95% interval reaches to each side: Student's t for a fit, and the normal for a likelihood. */
async function quantileFor(dof, signal) {
  if (dof === undefined) return NORMAL_QUANTILE;
  return dof > 0 ? (await call("POST", "v1/grad", { expr: QUANTILE, inputs: { dof } }, { signal })).value : NaN;
}
