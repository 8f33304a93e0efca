"""Fits the four rates of a predator-prey model through a Runge-Kutta Scan, and checks them against SciPy."""

import argparse

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares, minimize

import tapewire.client as tw

START, TRUE_RATES, GUESS = [2.0, 1.0], [1.1, 0.4, 0.3, 0.9], [1.0, 0.5, 0.4, 1.0]
STEPS, DT, OBSERVE_EVERY = 1000, 0.01, 25
TIMES = DT * np.arange(OBSERVE_EVERY, STEPS + 1, OBSERVE_EVERY)


def change(prey, predators, rates):
    """Lotka and Volterra's equations. They run on tensors and on plain numbers alike."""
    return prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])


def trajectory(rates):
    def slope(state):
        return tw.stack(change(state[0], state[1], rates))

    def runge_kutta(state, _):
        k1 = slope(state)
        k2 = slope(state + DT / 2 * k1)
        k3 = slope(state + DT / 2 * k2)
        k4 = slope(state + DT * k3)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return tw.scan(runge_kutta, np.array(START), np.zeros(STEPS))[1][OBSERVE_EVERY - 1 :: OBSERVE_EVERY]


def trajectory_by_scipy(rates):
    return solve_ivp(lambda _, y: change(*y, rates), (0, TIMES[-1]), START, "DOP853", TIMES, rtol=1e-11, atol=1e-11).y.T


def main(url):
    observed = trajectory_by_scipy(TRUE_RATES) + np.random.default_rng(0).normal(0, 0.1, (len(TIMES), 2))
    with tw.connect_blocking(url) as ctx:
        misfit = ctx.value_and_grad(lambda rates: tw.mean((trajectory(rates) - observed) ** 2))
        fitted = minimize(misfit, GUESS, jac=True, method="L-BFGS-B", bounds=[(0.1, 2)] * 4, tol=1e-14).x
    expected = least_squares(lambda rates: (trajectory_by_scipy(rates) - observed).ravel(), GUESS).x
    print("true rates:        ", TRUE_RATES)
    print("through Scan:      ", fitted.round(5))
    print("by SciPy's solvers:", expected.round(5))
    np.testing.assert_allclose(fitted, expected, rtol=1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="where the service is (default: one inside this process)")
    main(parser.parse_args().url)
