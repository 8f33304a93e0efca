"""Samples the posterior of a regression line with NUTS, and checks it against the closed form.

With a flat prior on the coefficients and on log(sigma), each coefficient's posterior is a Student's t.
"""

import argparse

import numpy as np
from scipy import stats
from tqdm import tqdm

import tapewire.client as tw

ROWS = 40


def log_density(w, sigma, x, y):
    return tw.sum(tw.normal_lpdf(y, w[0] + w[1] * x, sigma)) - tw.log(sigma)


def sample(ctx, x, y):
    with tqdm(disable=None, leave=False, unit=" draws") as bar:

        def show(progress):
            if progress.stage == "sampling":
                bar.total = progress.total
                bar.update(progress.done - bar.n)

        start = {"w": [0, 0], "sigma": 1}
        return ctx.sample(log_density, start, {"x": x, "y": y}, lower={"sigma": 0}, seed=1, progress=show)


def main(url):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    y = 1.5 - 0.8 * x + rng.normal(0, 0.5, ROWS)
    with tw.connect_blocking(url) as ctx:
        posterior = sample(ctx, x, y)
    print(posterior)

    line = stats.linregress(x, y)
    exact = stats.t(ROWS - 2, [line.intercept, line.slope], [line.intercept_stderr, line.stderr])
    print("\nclosed form for w: mean", exact.mean().round(4), "sd", exact.std().round(4))
    assert not posterior.warnings
    np.testing.assert_allclose(posterior.summary["w"]["mean"], exact.mean(), atol=0.1 * exact.std().min())
    np.testing.assert_allclose(posterior.summary["w"]["sd"], exact.std(), rtol=0.08)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="where the service is (default: one inside this process)")
    main(parser.parse_args().url)
