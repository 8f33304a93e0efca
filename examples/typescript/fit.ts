// Fits a Markov chain to a sequence, with the whole training loop on the service.
// `npm start` generates build/tapewire.ts from the OpenAPI document, so the compiler checks every request and reply.
import assert from "node:assert/strict";
import createClient from "openapi-fetch";
import type { components, paths } from "./build/tapewire.js";

type Schemas = components["schemas"];

const { TAPEWIRE_URL = "http://127.0.0.1:8000", TAPEWIRE_API_KEY } = process.env;
const headers = TAPEWIRE_API_KEY ? { Authorization: `Bearer ${TAPEWIRE_API_KEY}` } : {};
const client = createClient<paths, "application/json" | "application/problem+json">({ baseUrl: TAPEWIRE_URL, headers });

function answer<T>({ data, error }: { data?: T; error?: Schemas["Problem"] }): T {
  if (data === undefined) throw new Error(`${error?.code}: ${error?.detail}`);
  return data;
}

const states = [..."001210022101120001221020011202"].map(Number);
const [before, after] = [states.slice(0, -1), states.slice(1)];

const commands: Schemas["Batch"]["commands"] = [
  { do: "tensor", id: "before", value: before, dtype: "int32" },
  { do: "tensor", id: "after", value: after, dtype: "int32" },
  { do: "tensor", id: "logits", value: Array<number>(9).fill(0), shape: [3, 3], variable: true },
  {
    do: "function",
    name: "step",
    params: ["rate"],
    body: [
      { do: "tape", id: "t" },
      { do: "op", op: "Gather", inputs: ["logits", "before"], outputs: ["rows"], attrs: { axis: 0 } },
      { do: "op", op: "SparseSoftmaxCrossEntropyWithLogits", inputs: ["rows", "after"], outputs: ["losses", "_"] },
      { do: "op", op: "Mean", inputs: ["losses"], outputs: ["loss"] },
      { do: "gradient", tape: "t", targets: ["loss"], sources: ["logits"], outputs: ["slope"] },
      { do: "op", op: "ApplyGradientDescent", inputs: ["logits", "rate", "slope"] },
    ],
    returns: ["loss"],
  },
  // One step for each of 200 learning rates.
  { do: "op", op: "Scan", inputs: [{ value: Array<number>(200).fill(5) }], attrs: { body: "step", num_carry: 0 } },
  { do: "op", op: "Softmax", inputs: ["logits"], outputs: ["chances"] },
  { do: "sync" },
];

// A context that is left behind ends after ttl_s idle seconds.
const { id: context } = answer(await client.POST("/v1/contexts", { body: { ttl_s: 60 } }));
answer(await client.POST("/v1/contexts/{context}/batch", { params: { path: { context } }, body: { commands } }));
const { value } = answer(
  await client.GET("/v1/contexts/{context}/tensors/{id}", { params: { path: { context, id: "chances" } } }),
);
answer(await client.DELETE("/v1/contexts/{context}", { params: { path: { context } } }));

// The likeliest chances are the frequencies with which each state followed each other one.
const frequencies = [0, 1, 2].flatMap((from) => {
  const next = after.filter((_, i) => before[i] === from);
  return [0, 1, 2].map((to) => next.filter((state) => state === to).length / next.length);
});
const chances = [value].flat(2).map(Number); // Number also reads "NaN" and "Infinity"
console.log(`fitted  ${chances.map((x) => x.toFixed(6))}\ncounted ${frequencies.map((x) => x.toFixed(6))}`);
assert.ok(frequencies.every((frequency, i) => Math.abs(chances[i] - frequency) < 1e-9));
