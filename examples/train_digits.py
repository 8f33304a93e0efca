"""Trains a two-layer network on handwritten digits, op by op. Start the service first, with `make serve`."""

import asyncio

import numpy as np
from digits import cross_entropy, initial_weights, report, service_url, split_digits, train

import tapewire.client as tw


async def main(url):
    images, held_out, labels, held_out_labels = split_digits()
    rng = np.random.default_rng(0)
    async with tw.connect(url) as ctx:
        w1, b1 = ctx.variable(initial_weights(rng, 64, 64)), ctx.variable(np.zeros(64, np.float32))
        w2, b2 = ctx.variable(initial_weights(rng, 64, 10)), ctx.variable(np.zeros(10, np.float32))
        weights = [w1, b1, w2, b2]

        def model(x):
            return tw.relu(x @ w1 + b1) @ w2 + b2

        def step(x, y):
            with ctx.tape() as tape:
                loss = cross_entropy(model(x), y)
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(0.2 * gradient)
            return loss

        await train(step, images, labels, rng, epochs=30)
        await report(model(held_out), held_out_labels, wanted=0.95)


if __name__ == "__main__":
    asyncio.run(main(service_url(__doc__)))
