"""The solvers' values and derivatives, against closed forms and SciPy."""

import numpy as np
import pytest
from scipy import integrate, linalg, special
from support import do, op, problem

import tapewire.client as tw

close = np.testing.assert_allclose


def expansion(ctx, function, second_order):
    """The value, the Jacobian in both modes, and perhaps the Hessian of the sum."""

    def everything(x):
        hessians = [tw.hessian(lambda x: tw.sum(function(x)))(x)] if second_order else []
        return function(x), tw.jacrev(function)(x), tw.jacfwd(function)(x), *hessians

    return ctx.read(ctx.function(everything)(ctx.tensor([0.7, 1.5])))


TIMES, MANY = np.array([0, 0.5, 0.5, 2]), np.arange(9000.0)
CLOSED_FORMS = {
    "ode": (lambda p: tw.ode(lambda t, y: -p[0] * y * y, p[1], TIMES), lambda p: 1 / (p[0] * TIMES + 1 / p[1]), 1e-6),
    "ode at an equilibrium": (
        lambda p: tw.ode(lambda t, y: -3 * p[0] * y, p[1] - 1.5, TIMES * 3),
        lambda p: (p[1] - 1.5) * tw.exp(-9 * p[0] * TIMES),
        1e-6,
    ),
    "ode by its times": (
        lambda p: tw.ode(lambda t, y: p[0] * t * y, 1, [p[0], p[1], 2 * p[1]]),
        lambda p: tw.exp(p[0] * (tw.stack([p[0], p[1], 2 * p[1]]) ** 2 - p[0] ** 2) / 2),
        1e-6,
    ),
    "stiff ode": (
        lambda p: tw.ode(lambda t, y: 1e4 * (tw.sin(p[0] * t) - y) + p[0] * tw.cos(p[0] * t), 0, TIMES, stiff=True),
        lambda p: tw.sin(p[0] * TIMES),
        1e-5,
    ),
    "root": (lambda p: tw.root(lambda u: u**3 - p, np.zeros(2)), lambda p: p ** (1 / 3), 1e-13),
    "root of a system": (
        lambda p: tw.root(lambda u: [1e8 * (u[0] * u[1] - p[0]), tw.exp(u[1]) - p[1]], [3, 2]),
        lambda p: tw.stack([p[0] / tw.log(p[1]), tw.log(p[1])]),
        1e-12,
    ),
    "minimize": (
        lambda p: tw.minimize(lambda u: 100 * (u[1] - u[0] ** 2) ** 2 + p[1] * (p[0] - u[0]) ** 2 + 7, [-1.2, 1]),
        lambda p: tw.stack([p[0], p[0] ** 2]),
        1e-10,
    ),
    "integrate": (
        lambda p: tw.integrate(lambda s: tw.exp(-p[0] * s**2), 0, p[1]),
        lambda p: tw.erf(tw.sqrt(p[0]) * p[1]) * tw.sqrt(np.pi / p[0]) / 2,
        1e-12,
    ),
    "integrate from a pole to infinity": (
        lambda p: tw.integrate(lambda s: s ** (p[0] - 1) * tw.exp(-p[1] * s), 0, np.inf),
        lambda p: tw.exp(tw.lgamma(p[0])) / p[1] ** p[0],
        1e-8,
    ),
    "integrate across a jump": (
        lambda p: tw.integrate(lambda s: tw.where(s < 1.1, p[0], s), 0, p[1]),
        lambda p: 1.1 * p[0] + (p[1] ** 2 - 1.21) / 2,
        1e-7,
    ),
    "a root of an integral": (
        lambda p: tw.root(lambda u: tw.integrate(lambda s: p[0] * s, 0, u) - p[1], 1),
        lambda p: tw.sqrt(2 * p[1] / p[0]),
        1e-10,
    ),
}


@pytest.mark.parametrize("case", CLOSED_FORMS)
@pytest.mark.slow
def test_a_solver_has_the_derivatives_of_its_closed_form(blocking, case):
    solver, closed_form, tolerance = CLOSED_FORMS[case]
    second_order = case == "ode" or "ode" not in case  # each such Hessian takes seconds to trace
    for found, expected in zip(*(expansion(blocking, f, second_order) for f in (solver, closed_form)), strict=True):
        close(found, expected, atol=tolerance * (1e-3 + np.abs(expected).max()), rtol=0)


@pytest.mark.parametrize("stiff", [False, True])
def test_a_linear_system_and_its_gradient(blocking, stiff):
    a = np.array([[-2.0, 1.0], [0.5, -30.0]])

    def last(a):
        return tw.sum(tw.ode(lambda t, y: a @ y, [1, 2], [0, 1], stiff=stiff)[1])

    value, gradient = blocking.read(blocking.function(tw.value_and_grad(last))(a))
    close(value, (linalg.expm(a) @ [1, 2]).sum(), 1e-7)
    close(gradient, linalg.expm_frechet(a.T, np.outer([1, 1], [1, 2]))[1], 1e-6)


def test_robertson_s_kinetics(blocking):
    def rates(t, u):
        a, b, c = 0.04 * u[0], 3e7 * u[1] ** 2, 1e4 * u[1] * u[2]
        return [c - a, a - b - c, b]

    times = [0, 40, 4e5, 4e9]
    expected = integrate.solve_ivp(rates, (0, 4e9), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-18).y.T
    close(tw.ode(rates, blocking.tensor([1.0, 0, 0]), times, atol=1e-16, stiff=True).numpy(), expected, 1e-6)


@pytest.mark.parametrize(
    ("f", "a", "b", "expected"),
    [
        (lambda s: tw.exp(-((s - 30) ** 2)), -np.inf, np.inf, np.sqrt(np.pi)),
        (lambda s: 1 / (1 + s * s), np.inf, 1, -np.pi / 4),
        (lambda s: 1 / tw.sqrt(1 - s * s), -1, 1, np.pi),
        (tw.log, 0, 1, -1),
        (tw.sin, -2, 2, 0),
        (lambda s: tw.cos(200 * s), 0, 3, np.sin(600) / 200),
        (lambda s: 1 / s, 0, 0, 0),
        (lambda s: tw.exp(-s * np.array([1, 1e-3, 1e4])), 0, np.inf, [1, 1e3, 1e-4]),
    ],
)
def test_hard_integrals(blocking, f, a, b, expected):
    close(tw.integrate(f, blocking.tensor(float(a)), b).numpy(), expected, 1e-8, 1e-14)


@pytest.mark.parametrize(
    ("solve", "expected"),
    [
        (lambda x: tw.root(tw.atan, x + 20), 0),
        (lambda x: tw.root(lambda u: u * u - 2, x), np.sqrt(2)),
        (lambda x: tw.root(lambda u: u * tw.exp(u) - 1e-30, x + 1), 1e-30),
        (lambda x: tw.root(lambda u: tw.log(u) + 9, x + 5), np.exp(-9)),
        (
            lambda x: tw.root(lambda u: u * tw.exp(u) - MANY, x + np.ones(9000)),
            special.lambertw(MANY).real,
        ),
        (lambda x: tw.minimize(tw.cos, x), np.pi),
        (lambda x: tw.minimize(lambda u: tw.log(tw.cosh(u - 300)), x), 300),
        (lambda x: tw.minimize(lambda u: 1000 * u - tw.log(u), x + 1), 1e-3),
    ],
)
def test_hard_starts(blocking, solve, expected):
    close(solve(blocking.tensor(0.0)).numpy(), expected, 1e-13, 1e-300)


@pytest.mark.parametrize(
    ("solve", "words"),
    [
        (lambda x: tw.ode(lambda t, u: u * u, x, [0, 5]), r"ode: .* at t = 1\b"),
        (lambda x: tw.ode(lambda t, u: u, x, [0, 2, 1]), "never decrease, but it has 1"),
        (lambda x: tw.root(lambda u: u * u + 1, x), "root: it found no zero"),
        (lambda x: tw.root(tw.exp, x), "root: it found no zero"),
        (lambda x: tw.minimize(lambda u: -u * u, x), "minimize: it found no minimum"),
        (lambda x: tw.integrate(lambda s: 1 / (s - 0.3), -x, x), "integrate: .* near 0.(3|29999)"),
        (lambda x: tw.integrate(lambda s: 1 / s, x, np.inf), "integrate: it does not converge"),
    ],
)
def test_a_failure_says_where_and_why(either_tier, solve, words):
    with pytest.raises(tw.InvalidArgumentError, match=words):
        solve(either_tier.tensor(1.0)).numpy()
    with pytest.raises(tw.InvalidArgumentError):
        either_tier.sync()


def test_solvers_in_a_batch_and_in_float32(blocking):
    def both(k):
        return tw.ode(lambda t, y: -k * y, k, [0, 1])[1], tw.root(lambda u: u * u - k, k)

    k = np.array([0.5, 2, 9], np.float32)
    decayed, roots = blocking.read(tw.vmap(both)(blocking.tensor(k)))
    assert decayed.dtype == roots.dtype == np.float32
    close([decayed, roots], [k * np.exp(-k), np.sqrt(k)], 1e-4)


def test_the_ops_on_the_wire(caller):
    caller.run(do("function", name="f", params=["u", "k"], expr="u^2 - k"), op("Root", [1, 9], "x", function="f"))
    assert caller.read("x") == 3
    wrong = op("Minimize", [[1, 2], 9], function="f")
    problem(caller.post("/batch", commands=[wrong]), "INVALID_ARGUMENT", "must give a scalar", "[2]")
