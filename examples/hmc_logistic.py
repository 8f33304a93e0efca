"""Samples a Bayesian logistic regression by Hamiltonian Monte Carlo, and checks it against quadrature.

The whole chain, leapfrog steps and all, is one loop on the service.
"""

import argparse

import numpy as np
from scipy.special import log_expit

import tapewire.client as tw

DRAWS, WARM_UP, LEAPS, STEP, PRIOR_SD = 6000, 500, 8, 0.09, 2.5


def simulate(rng):
    features = np.column_stack([np.ones(120), rng.normal(size=(120, 2))])
    return features, (rng.logistic(size=120) < features @ [-0.5, 1.5, -1.0]).astype(float)


def sample(ctx, features, outcomes):
    energy = ctx.value_and_grad(
        ctx.formula("z = X @ w; sum(softplus(z) - y*z) + sum((w/sd)^2)/2", "w", X=features, y=outcomes, sd=PRIOR_SD)
    )

    def transition(position, _):
        momentum = tw.ops.RandomNormal(shape=[3])
        step = STEP * (0.5 + tw.ops.RandomUniform(shape=[]))

        def leap(i, w, p):
            p = p - step / 2 * energy(w)[1]
            w = w + step * p
            return i + 1, w, p - step / 2 * energy(w)[1]

        _, proposal, final = tw.while_loop(lambda i, w, p: i < LEAPS, leap, (0, position, momentum))
        gain = energy(position)[0] - energy(proposal)[0] + tw.sum(momentum**2 - final**2) / 2
        position = tw.where(tw.log(tw.ops.RandomUniform(shape=[])) < gain, proposal, position)
        return position, position

    return tw.scan(transition, ctx.tensor(np.zeros(3)), np.zeros(WARM_UP + DRAWS))[1].numpy()[WARM_UP:]


def by_quadrature(features, outcomes):
    """The posterior's means and standard deviations, from a grid and NumPy alone."""
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 57)] * 3), axis=-1).reshape(-1, 3)
    log_density = -np.sum((grid / PRIOR_SD) ** 2, axis=1) / 2
    for row, outcome in zip(features, outcomes, strict=True):
        log_density += log_expit((2 * outcome - 1) * grid @ row)
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, axis=0, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))


def main(url):
    features, outcomes = simulate(np.random.default_rng(0))
    with tw.connect_blocking(url) as ctx:
        draws = sample(ctx, features, outcomes)
    mean, sd = by_quadrature(features, outcomes)
    print("HMC:        mean", draws.mean(0).round(3), "sd", draws.std(0).round(3))
    print("quadrature: mean", mean.round(3), "sd", sd.round(3))
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.15 * sd.min())
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.12)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="where the service is (default: one inside this process)")
    main(parser.parse_args().url)
