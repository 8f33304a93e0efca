"""The models of `problems/posteriors.py`, and NUTS on a host device for each chain."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as d
from numpyro import infer, sample

from benchmarks.problems import posteriors

numpyro.set_host_device_count(posteriors.CHAINS)
numpyro.enable_x64()
numpyro.enable_validation(False)


def _rehearsal():
    sample("mu", d.Normal(0, 1))


def _hierarchy(y, errors):
    mu, tau, z = sample("mu", d.Normal(0, 5)), sample("tau", d.HalfCauchy(5)), sample("z", d.Normal().expand(y.shape))
    sample("y", d.Normal(mu + tau * z, errors), obs=y)


def _autoregression(y, lags):
    alpha, beta = sample("alpha", d.Normal(0, 10)), sample("beta", d.Normal(0, 10).expand(lags.shape[1:]))
    sample("y", d.Normal(alpha + lags @ beta, sample("sigma", d.HalfCauchy(2.5))), obs=y)


def _garch(y):
    mu, base = sample("mu", d.Normal(0, 10)), sample("base", d.HalfNormal(10))
    shock, share = sample("shock", d.Uniform()), sample("share", d.Uniform())

    def step(variance, error):
        return base + shock * error**2 + share * (1 - shock) * variance, variance

    sample("y", d.Normal(mu, jnp.sqrt(jax.lax.scan(step, 1.0, y - mu)[1])), obs=y)


def _gaussian_process(x, y):
    rho, alpha = sample("rho", d.Gamma(25, 4)), sample("alpha", d.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-(((x[:, None] - x) / rho) ** 2) / 2)
    sample("y", d.MultivariateNormal(0, kernel + sample("noise", d.HalfNormal(1)) * jnp.eye(len(x))), obs=y)


def _mixture(y):
    low, gap = sample("low", d.Normal(0, 2)), sample("gap", d.HalfNormal(5))
    sigma, theta = sample("sigma", d.HalfNormal(2).expand([2])), sample("theta", d.Beta(5, 5))
    parts = d.Normal(jnp.stack([low, low + gap]), sigma)
    sample("y", d.MixtureSameFamily(d.Categorical(jnp.stack([theta, 1 - theta])), parts), obs=y)


def posterior(_, name):
    problem, seeds = getattr(posteriors, name)(), itertools.count()
    start = infer.init_to_value(values={key: np.array(value) for key, value in problem.start.items()})

    # `chain_method="parallel"` makes a new pmap, and so compiles again, at each run. This one is kept.
    @jax.pmap
    def chains(key):
        kernel = infer.NUTS(globals()[f"_{name}"], dense_mass=True, init_strategy=start)
        mcmc = infer.MCMC(kernel, num_warmup=posteriors.WARMUP, num_samples=posteriors.DRAWS, progress_bar=False)
        mcmc.run(key, **problem.data)
        return mcmc.get_samples()

    def step():
        draws = chains(jax.random.split(jax.random.key(next(seeds)), posteriors.CHAINS))
        return [np.asarray(draws[key]) for key in problem.start]

    return step
