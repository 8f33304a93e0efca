"""Trains a small convolutional network on handwritten digits, with Adam and a traced step."""

import asyncio

import numpy as np
from digits import cross_entropy, initial_weights, report, service_url, split_digits, train

import tapewire.client as tw

FILTERS = 32


async def main(url):
    images, held_out, labels, held_out_labels = split_digits()
    rng = np.random.default_rng(0)
    async with tw.connect(url) as ctx:
        filters, b1 = ctx.variable(initial_weights(rng, 3, 3, 1, FILTERS)), ctx.variable(np.zeros(FILTERS, np.float32))
        dense, b2 = ctx.variable(initial_weights(rng, 16 * FILTERS, 10)), ctx.variable(np.zeros(10, np.float32))
        weights = [filters, b1, dense, b2]
        optimizer = tw.Adam(weights, learning_rate=0.005)

        def model(x):
            maps = tw.conv(x.reshape(-1, 8, 8, 1), filters, padding="SAME")
            pooled = tw.max_pool(tw.relu(maps + b1), 2)
            return pooled.reshape(len(x), -1) @ dense + b2

        @ctx.function
        def step(x, y):
            with ctx.tape() as tape:
                loss = cross_entropy(model(x), y)
            optimizer.step(tape.gradient(loss, weights))
            return loss

        await train(step, images, labels, rng, epochs=25)
        await report(model(held_out), held_out_labels, wanted=0.97)


if __name__ == "__main__":
    asyncio.run(main(service_url(__doc__)))
