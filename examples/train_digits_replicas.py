"""Trains on handwritten digits with each batch split over two replicas. Start the service first, with `make serve`."""

import asyncio

import numpy as np
from digits import initial_weights, report, service_url, split_digits, train

import tapewire.client as tw

BATCH = 64


async def main(url):
    images, held_out, labels, held_out_labels = split_digits()
    rng = np.random.default_rng(0)
    async with tw.connect(url, replicas=2) as ctx:
        initial = initial_weights(rng, 64, 64), np.zeros(64), initial_weights(rng, 64, 10), np.zeros(10)
        w1, b1, w2, b2 = weights = [ctx.variable(value, "float32", mirrored=True) for value in initial]
        optimizer = tw.Adam(weights, 0.01)

        def model(x):
            return tw.relu(x @ w1 + b1) @ w2 + b2

        @ctx.function
        def step(x, y):
            with ctx.tape() as tape:
                losses, _ = tw.ops.SparseSoftmaxCrossEntropyWithLogits(model(x), y)
                share = tw.sum(losses) / BATCH  # this replica's share of the batch's mean
            optimizer.step(tape.gradient(share, weights))  # a mirrored variable's gradient sums over the replicas
            return tw.shards(tw.all_reduce(share))[0]

        await train(lambda x, y: step(ctx.shard(x), ctx.shard(y)), images, labels, rng, epochs=20, batch=BATCH)
        await report(model(held_out), held_out_labels, wanted=0.95)


if __name__ == "__main__":
    asyncio.run(main(service_url(__doc__)))
