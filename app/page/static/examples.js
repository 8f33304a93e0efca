// The page opens on the first.

export const EXAMPLES = {
  Wave: {
    formula: "exp(-x^2 / 4) * sin(k * x)",
    inputs: { x: "0.8", k: "3" },
    plot: { along: "x", range: ["-4", "4"] },
  },
  "Line loss": {
    formula: "residual = a*x + b - y\nmean(residual^2)",
    inputs: { a: "1", b: "0" },
    columns: ["x", "y"],
    csv: "x,y\n0,1.1\n1,2.9\n2,5.2\n3,6.8\n4,9.1\n",
    plot: { along: "a", range: ["0", "4"] },
  },
  Softmax: {
    formula: "softmax(z / temperature)",
    inputs: { z: "[1, 2, 0.5]", temperature: "0.8" },
    plot: { along: "z[0]", range: ["-3", "7"] },
  },
  "Decay fit": {
    task: { name: "fit" },
    formula: "a * exp(-k*t) + c - y",
    inputs: { a: "1", k: "1", c: "0" },
    bounds: { k: ["0", ""] },
    columns: ["t", "y"],
    csv: "t,y\n0,9.8\n0.5,8.3\n1,6.4\n1.5,5.6\n2,4.3\n3,3.2\n4,2.1\n5,1.9\n6,1.3\n8,1.3\n10,0.9\n",
  },
  Posterior: {
    task: { name: "sample" },
    formula: "prior = normal_lpdf(mu, 0, 10) + exponential_lpdf(sigma, 1)\nprior + sum(normal_lpdf(y, mu, sigma))",
    inputs: { mu: "0", sigma: "1" },
    bounds: { sigma: ["0", ""] },
    columns: ["y"],
    csv: "y\n4.2\n5.1\n3.6\n4.9\n6.0\n4.4\n5.5\n3.9\n",
  },
};
