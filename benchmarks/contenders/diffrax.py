import diffrax
import jax.numpy as jnp

from benchmarks.contenders.jax import loss_and_gradient
from benchmarks.problems import equations


def equation(_, name, size):
    problem = getattr(equations, name)(size)
    term = diffrax.ODETerm(lambda _, y, p: jnp.stack(problem.rates(jnp, p, y)))
    solver = diffrax.Kvaerno5() if problem.stiff else diffrax.Tsit5()
    controller = diffrax.PIDController(rtol=equations.RTOL, atol=equations.ATOL)

    def loss(p, y0, times, seen, scales):
        saved = diffrax.SaveAt(ts=times)
        solution = diffrax.diffeqsolve(
            term, solver, times[0], times[-1], None, y0, p, saveat=saved, stepsize_controller=controller
        )
        return jnp.sum(((solution.ys - seen) / scales) ** 2)

    return loss_and_gradient(loss, problem.unknowns, problem.data)
