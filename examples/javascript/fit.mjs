// Locates a transmitter from its distances to five beacons, with the stateless /v1/grad alone.
import assert from "node:assert/strict";

const { TAPEWIRE_URL = "http://127.0.0.1:8000", TAPEWIRE_API_KEY } = process.env;

// JSON.stringify writes NaN and Infinity as null. Tapewire reads them as strings.
const nonFinite = (_, value) => (typeof value === "number" && !Number.isFinite(value) ? String(value) : value);

async function grad(request) {
  const reply = await fetch(`${TAPEWIRE_URL}/v1/grad`, {
    method: "POST",
    headers: TAPEWIRE_API_KEY ? { Authorization: `Bearer ${TAPEWIRE_API_KEY}` } : {},
    body: JSON.stringify(request, nonFinite),
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(`${answer.code}: ${answer.detail}`);
  return answer;
}

const truth = [3.2, 6.9];
const beacons = [[0, 0], [10, 0], [0, 10], [10, 10], [5, -3]];
const ranges = Float64Array.from(beacons, ([x, y]) => Math.hypot(x - truth[0], y - truth[1]));
ranges[3] = Infinity; // this beacon heard nothing

const expr = `
  distances = sqrt(sum((beacons - p)^2, axis=1))
  sum(where(isfinite(ranges), distances - ranges, 0)^2)`;
const inputs = { beacons, ranges };

// One request tries a grid of starting points.
const grid = [1, 5, 9].flatMap((x) => [1, 5, 9].map((y) => [x, y]));
const { value: misfits } = await grad({ expr, inputs, points: grid.map((p) => ({ p })) });
let p = grid[misfits.indexOf(Math.min(...misfits))];

// Newton's method, from the best of them.
for (let step = 0; step < 8; step++) {
  const { gradients, hessian } = await grad({ expr, inputs: { ...inputs, p }, wrt: ["p"], hessian: true });
  const [gx, gy] = gradients.p;
  const [[a, b], [c, d]] = hessian.p.p;
  p = [p[0] - (d * gx - b * gy) / (a * d - b * c), p[1] - (a * gy - c * gx) / (a * d - b * c)];
}

console.log(`found at ${p.map((x) => x.toFixed(9))}; it was put at ${truth}`);
assert.ok(Math.hypot(p[0] - truth[0], p[1] - truth[1]) < 1e-9);
