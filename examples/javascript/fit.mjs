// Fits a differential equation for a drug that passes from the gut to the blood, with no context and no packages.
import assert from "node:assert/strict";

const { TAPEWIRE_URL = "http://127.0.0.1:8000", TAPEWIRE_API_KEY } = process.env;

// JSON.stringify writes NaN and Infinity as null. Tapewire reads them as strings.
const nonFinite = (_, value) => (typeof value === "number" && !Number.isFinite(value) ? String(value) : value);

async function post(route, request) {
  const reply = await fetch(`${TAPEWIRE_URL}/v1/${route}`, {
    method: "POST",
    headers: TAPEWIRE_API_KEY ? { Authorization: `Bearer ${TAPEWIRE_API_KEY}` } : {},
    body: JSON.stringify(request, nonFinite),
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(`${answer.code}: ${answer.detail}`);
  return answer;
}

// The measurements are made up: this equation's closed form, a few percent off.
const dose = 100;
const exact = ({ ka, ke, volume }, t) => ((dose * ka) / (volume * (ka - ke))) * (Math.exp(-ke * t) - Math.exp(-ka * t));
const truth = { ka: 1.5, ke: 0.2, volume: 30 };
const hours = [0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24];
const seen = Float64Array.from(hours, (t, i) => exact(truth, t) * (1 + 0.03 * Math.sin(2.4 * i)));
seen[5] = NaN; // this sample was lost

const expr = `
def rates(t, y):
    return [-ka * y[0], ka * y[0] - ke * y[1]]

half_life = log(2) / ke
level = ode(rates, [dose, 0], hours)[:, 1] / volume
(level - seen)[isfinite(seen)]`;
const data = { dose, hours, seen };

// A fit finds the minimum near its start, so one request first tries a grid of them.
const grid = [1, 3].flatMap((ka) => [0.03, 0.3].flatMap((ke) => [10, 50].map((volume) => ({ ka, ke, volume }))));
const misfits = (await post("grad", { expr, inputs: data, points: grid })).value.map((residuals) => Math.hypot(...residuals));
const start = grid[misfits.indexOf(Math.min(...misfits))];

const wrt = Object.keys(start);
const lower = { ka: 0, ke: 0, volume: 0 };
const fit = await post("fit", { expr, inputs: { ...data, ...start }, wrt, lower, report: ["half_life"] });
for (const [name, estimate] of Object.entries(fit.solution)) {
  console.log(`${name} = ${estimate.toPrecision(4)} ± ${Number(fit.std_errors[name]).toPrecision(2)}`);
}
fit.warnings.forEach((sentence) => console.warn(sentence));

// By the closed form too, this is the sum of squares, and a small step in any unknown makes it worse.
const squares = (at) => hours.reduce((sum, t, i) => sum + (Number.isNaN(seen[i]) ? 0 : (exact(at, t) - seen[i]) ** 2), 0);
const least = squares(fit.solution);
assert.ok(fit.converged && Math.abs(fit.value / least - 1) < 1e-5);
for (const name of wrt) {
  for (const factor of [0.9999, 1.0001]) assert.ok(squares({ ...fit.solution, [name]: factor * fit.solution[name] }) > least);
  assert.ok(Math.abs(fit.solution[name] - truth[name]) < 3 * fit.std_errors[name]);
}
