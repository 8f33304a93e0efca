import functools
import types

import jax
import numpy as np

from benchmarks import inputs, problems
from benchmarks.problems import models

jax.config.update("jax_enable_x64", True)


def _value_and_gradient(function, array):
    both, x = jax.jit(jax.value_and_grad(function)), jax.numpy.asarray(array)

    def step():
        value, gradient = jax.block_until_ready(both(x))
        return lambda: np.append(gradient, value / x.size)

    return step


def formula(_, name, size, dtype):
    return _value_and_gradient(functools.partial(getattr(inputs, name), jax.numpy), inputs.vector(size, dtype))


def scan(_, steps):
    def final(x):
        return jax.lax.scan(lambda y, _: (y + jax.numpy.sin(y) / steps, None), x, length=steps)[0].sum()

    return _value_and_gradient(final, inputs.vector(4, "float64"))


def _horner(x, t):
    return jax.lax.scan(lambda total, c: (total * t + c, None), jax.numpy.zeros_like(t), x, reverse=True)[0]


_LIBRARY = types.SimpleNamespace(
    **vars(jax.numpy),
    sigmoid=jax.nn.sigmoid,
    softplus=jax.nn.softplus,
    logsumexp=jax.nn.logsumexp,
    power_series=_horner,
    cholesky=jax.numpy.linalg.cholesky,
    solve=jax.numpy.linalg.solve,
    solve_lower=functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True),
    scan=jax.lax.scan,
    while_loop=jax.lax.while_loop,
    value_and_grad=jax.value_and_grad,
    grad=jax.grad,
    grad_through_while=jax.jacfwd,  # JAX has no reverse mode for a while_loop
    jacobian=jax.jacfwd,
    hessian=jax.hessian,
)


def problem(_, name, size):
    function, *arrays = problems.find(name)(_LIBRARY, size)
    jitted, arguments = jax.jit(function), jax.block_until_ready(jax.tree.map(jax.numpy.asarray, arrays))

    def step():
        results = jax.block_until_ready(jitted(*arguments))
        return lambda: jax.tree.leaves(results)

    return step


def model(_, name, size):
    _, loss, unknowns, data = getattr(models, name)(size)
    return loss_and_gradient(functools.partial(loss, _LIBRARY), unknowns, data)


def loss_and_gradient(loss, unknowns, data):
    both = jax.jit(jax.value_and_grad(loss))
    data = jax.block_until_ready(jax.tree.map(jax.numpy.asarray, data))

    def step():
        results = jax.block_until_ready(both(unknowns, **data))
        return lambda: list(results)

    return step
