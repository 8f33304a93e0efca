import functools

import jax
import numpy as np

from benchmarks import inputs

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
