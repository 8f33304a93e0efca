import functools
import itertools
import json
import types

import numpy as np

import tapewire.client as tw
from benchmarks import inputs, problems
from benchmarks.contenders import bare
from benchmarks.networks import data as network_data
from benchmarks.networks import plain
from benchmarks.networks import tapewire as networks
from benchmarks.problems import equations, models, posteriors, regressions


def chain(ctx, ops, repeated):
    """Unless `repeated`, one constant differs a little each time, so that no plan can be reused."""
    x, count = ctx.tensor(inputs.vector(16, "float32")), itertools.count()

    async def step():
        with ctx.tape(x) as tape:
            y = tw.sum(inputs.chain(tw, x, ops, 0.1 if repeated else 0.1 + 1e-13 * next(count)))
        return await tape.gradient(y, x)

    return step


def _loss(logits, labels):
    return tw.mean(tw.ops.SparseSoftmaxCrossEntropyWithLogits(logits, labels)[0])


def train(ctx, sizes, traced):
    arrays, x, labels = inputs.network(*sizes)
    weights = w1, b1, w2, b2 = [ctx.variable(array) for array in arrays]

    def update(x, labels):
        with ctx.tape() as tape:
            loss = _loss(tw.relu(x @ w1 + b1) @ w2 + b2, labels)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(inputs.RATE * gradient)
        return loss

    return _reading(ctx.function(update) if traced else update, ctx.tensor(x), ctx.tensor(labels))


def train_conv(ctx, batch):
    arrays, x, labels = inputs.conv_network(batch)
    weights = filters, b1, dense, b2 = [ctx.variable(array) for array in arrays]
    optimizer = tw.Adam(weights, epsilon=1e-12)

    @ctx.function
    def update(x, labels):
        with ctx.tape() as tape:
            maps = tw.ops.Conv2D(x, filters, strides=[1, 1, 1, 1], padding="SAME")
            pooled = tw.ops.MaxPool(tw.relu(maps + b1), ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")
            loss = _loss(pooled.reshape(batch, -1) @ dense + b2, labels)
        optimizer.step(tape.gradient(loss, weights))
        return loss

    return _reading(update, ctx.tensor(x), ctx.tensor(labels))


def network(ctx, name, size, is_plain):
    arrays, *batch = getattr(network_data, name)(size)
    weights = {key: ctx.variable(array) for key, array in arrays.items()}
    optimizer = tw.Adam(list(weights.values()), epsilon=1e-12)

    @ctx.function
    def update(*batch):
        loss, gradients = getattr(networks, name)(plain if is_plain else tw, weights, *batch)
        optimizer.step([gradients[key] for key in weights])
        return loss

    return _reading(update, *map(ctx.tensor, batch))


def _reading(function, *arguments):
    async def step():
        return await function(*arguments)

    return step


def _value_and_gradient(both, x):
    async def step():
        value, gradient = both(x)
        found = await value  # they come from one call, so the gradient is there too

        async def answer():
            return np.append(await gradient, found / x.size)

        return answer

    return step


def formula(ctx, name, size, dtype):
    function = functools.partial(getattr(inputs, name), tw)
    return _value_and_gradient(ctx.value_and_grad(function), ctx.tensor(inputs.vector(size, dtype)))


def scan(ctx, steps):
    def final(x):
        return tw.sum(tw.scan(lambda y, _: (y + tw.sin(y) / steps, None), x, np.zeros(steps))[0])

    return _value_and_gradient(ctx.value_and_grad(final), ctx.tensor(inputs.vector(4, "float64")))


def _library():
    own = {
        "power_series": lambda x, t: t[:, None] ** np.arange(len(x)) @ x,
        "cholesky": tw.ops.Cholesky,
        "solve": tw.ops.MatrixSolve,
        "solve_lower": tw.ops.MatrixTriangularSolve,
        "while_loop": lambda test, step, state: tw.while_loop(lambda *s: test(s), lambda *s: step(s), state),
        "grad_through_while": tw.grad,
        "jacobian": tw.jacfwd,
    }
    return types.SimpleNamespace(**vars(tw) | own)


def _leaves(tree):
    return [leaf for branch in tree for leaf in _leaves(branch)] if isinstance(tree, tuple | list) else [tree]


def problem(ctx, name, size):
    function, *arrays = problems.find(name)(_library(), size)
    traced = ctx.function(function)
    arguments = [tuple(map(ctx.tensor, x)) if isinstance(x, tuple) else ctx.tensor(x) for x in arrays]

    async def step():
        results = traced(*arguments)
        # All results come from one call, so they are there once the first is. A large one stays resident.
        await (results[0] if isinstance(results, tuple) else ctx.sync())
        return lambda: ctx.read(_leaves(results))

    return step


def model(ctx, name, size):
    expr, _, unknowns, data = getattr(models, name)(size)
    return _loss_and_gradient(ctx, expr, unknowns, data)


def equation(ctx, name, size):
    problem = getattr(equations, name)(size)
    return _loss_and_gradient(ctx, problem.formula, problem.unknowns, problem.data)


def _sender(ctx):
    return bare.sender(str(ctx._session.http.client.base_url))


def _loss_and_gradient(ctx, expr, unknowns, data):
    """The first step also defines the function."""
    send, path = _sender(ctx), f"/v1/contexts/{ctx.id}"
    for key, array in data.items():
        send("POST", f"{path}/tensors", {"id": key, "value": array.tolist()})
    define = functools.cache(lambda: send("PUT", f"{path}/functions/model", {"params": ["p"], "expr": expr}))

    def step():
        define()
        reply = send("POST", f"{path}/functions/model/grad", {"inputs": {"p": unknowns.tolist()}, "wrt": "p"})
        return lambda: [np.array(reply["value"]), np.array(reply["gradients"]["p"])]

    return step


def _estimator(ctx, route, expr, start, data):
    """Sends the formula and all its data in one request."""
    send = _sender(ctx)

    def estimate(**options):
        inputs = start | {key: array.tolist() for key, array in data.items()}
        reply = send("POST", f"/v1/{route}", {"expr": expr, "inputs": inputs, "wrt": list(start)} | options)
        if "code" in reply or not reply.get("converged", True):
            raise RuntimeError(f"{route} failed: {reply}")
        return reply

    return estimate


def regression(ctx, name):
    curve = regressions.curve(name)
    fit = _estimator(ctx, "fit", f"{curve.formula} - y", {"b": curve.start}, curve.data)

    def step():
        reply = fit()
        return [np.array(reply[field]["b"]) for field in ("solution", "std_errors")]

    return step


def mixed_model(ctx, size):
    data = regressions.grouped_outcomes(size) | {"u": np.zeros(size)}
    minimize = _estimator(ctx, "minimize", regressions.MIXED_MODEL, {"b": [0, 0, 0], "tau": 1}, data)

    def step():
        reply = minimize(random=["u"], lower={"tau": 0}, errors=True)
        found = [np.append(reply[field]["b"], reply[field]["tau"]) for field in ("solution", "std_errors")]
        return [*found, np.array([reply["value"]])]

    return step


def posterior(ctx, name):
    problem, seeds = getattr(posteriors, name)(), itertools.count()
    sample = _estimator(ctx, "sample", problem.formula, problem.start, problem.data)
    bounds = {"lower": dict.fromkeys(problem.positive, 0), "upper": dict.fromkeys(problem.shares, 1)}
    counts = {"chains": posteriors.CHAINS, "warmup": posteriors.WARMUP, "draws": posteriors.DRAWS}

    def step():
        draws = sample(seed=next(seeds), **bounds, **counts)["draws"]
        return [np.array(draws[key]) for key in problem.start]

    return step


def grad_request(ctx):
    post = bare.poster(str(ctx._session.http.client.base_url), "/v1/grad")
    return lambda: json.loads(post())["gradients"]["x"]


def upload(ctx):
    array = inputs.vector(inputs.BULK_BYTES // 4, "float32")

    async def step():
        x = ctx.tensor(array)
        await ctx.sync()
        return x[-1000:].numpy

    return step


def download(ctx):
    x = ctx.tensor(inputs.vector(inputs.BULK_BYTES // 4, "float32"))

    async def step():
        return (await x)[-1000:].copy()

    return step
