import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from benchmarks.problems import regressions

jax.config.update("jax_enable_x64", True)


def regression(_, name):
    """Only the Jacobian is compiled: NumPy has the residuals sooner."""
    curve = regressions.curve(name)
    x, y = curve.data.values()
    jacobian = jax.jit(jax.jacfwd(lambda b: curve.function(jnp, b, x)))

    def step():
        found = optimize.least_squares(
            lambda b: curve.function(np, b, x) - y, curve.start, lambda b: np.asarray(jacobian(b)), x_scale="jac"
        )
        variance = 2 * found.cost / (len(y) - len(found.x))
        return [found.x, np.sqrt(variance * np.sum(np.linalg.pinv(found.jac) ** 2, axis=1))]

    return step
